"""The exceptions. Their messages are those of the command line."""


class Error(Exception):
    """Something could not be done; the message names the place, the cause and the remedy."""

    __module__ = "undrift"


class UsageError(Error, ValueError):
    """The settings or arguments are at fault, and not the data or the machine."""

    __module__ = "undrift"

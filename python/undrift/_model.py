"""What `train` learned."""

import os
from typing import Any, TypeAlias

from . import _native

Path: TypeAlias = str | os.PathLike[str]


class Model:
    """What was learned from healthy logs. `Model.load` and `train` make one, and its file is the command line's."""

    __module__ = "undrift"

    def __init__(self, native: _native.Model, training: dict[str, Any] | None = None) -> None:
        if not isinstance(native, _native.Model):
            raise TypeError("a Model comes from Model.load(path) or undrift.train(...).")
        self._native = native
        self.training = training
        """What `undrift train --json` prints; `None` for a model that was loaded."""

    @classmethod
    def load(cls, path: Path) -> "Model":
        """Reads a file that `save` or `undrift train` wrote."""
        return cls(_native.Model.load(path))

    def save(self, path: Path) -> None:
        """Replaces the file in one step."""
        self._native.save(path)

    @property
    def columns(self) -> list[str]:
        """The values of a logged row: the channels, the actions, the trusted channels."""
        return self._native.names()[0]

    @property
    def channels(self) -> list[str]:
        """The sensors that may drift."""
        return self._native.names()[1]

    @property
    def actions(self) -> list[str]:
        """The values of an action."""
        return self._native.names()[2]

    @property
    def observations(self) -> list[str]:
        """The values of an observation: the channels, and then the trusted channels."""
        columns, channels, actions = self._native.names()
        return channels + columns[len(channels) + len(actions) :]

    @property
    def hash(self) -> str:
        """Identifies its contents; the `corrections` table repeats it."""
        return self._native.hash()

    def __getstate__(self) -> tuple[bytes, dict[str, Any] | None]:
        return self._native.to_bytes(), self.training

    def __setstate__(self, state: tuple[bytes, dict[str, Any] | None]) -> None:
        self._native, self.training = _native.Model(state[0]), state[1]

    def __repr__(self) -> str:
        return f"Model(hash={self.hash!r}, observations={self.observations}, actions={self.actions})"


def as_model(model: Model | Path) -> Model:
    if not isinstance(model, Model | str | os.PathLike):
        raise TypeError(f"the model must be an undrift.Model or the path of its file, not {type(model).__name__}.")
    return model if isinstance(model, Model) else Model.load(model)

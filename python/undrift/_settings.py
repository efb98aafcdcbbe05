"""Settings on their way to the native code."""

import datetime
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ._errors import UsageError

Settings: TypeAlias = Mapping[str, Any]


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    # As in a pipeline file, these become text, which a setting for a number refuses by name.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(settings: Settings | None) -> str:
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"settings must be a dict, nested as a pipeline file is, not {type(settings).__name__}.")
    if dotted := next((key for key in settings or {} if "." in str(key)), None):
        raise UsageError(f'settings are nested: write `{dotted}` like {{"correction": {{"mode": "monitor"}}}}.')
    return json.dumps(_plain(settings or {}))


def given(**settings: object) -> dict[str, object]:
    return {key: value for key, value in settings.items() if value is not None}


def names(given: Sequence[str] | None) -> list[str] | None:
    """One name alone is a list of one, and not of its letters."""
    return None if given is None else [given] if isinstance(given, str) else list(given)

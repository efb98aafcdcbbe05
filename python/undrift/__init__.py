"""Estimates and corrects sensor drift, from healthy logs alone.

`train` learns from healthy logs, `correct` corrects a table, and a `Corrector` follows one device inside a control
loop. `undrift.gym` has wrappers for Gymnasium.
"""

from ._commands import Results, correct, report, train
from ._corrector import Alarm, Corrector, Interval, Posterior
from ._errors import Error, UsageError
from ._model import Model
from ._native import __version__

__all__ = [
    "Alarm",
    "Corrector",
    "Error",
    "Interval",
    "Model",
    "Posterior",
    "Results",
    "UsageError",
    "__version__",
    "correct",
    "report",
    "train",
]

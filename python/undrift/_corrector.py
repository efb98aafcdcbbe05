"""One device, a step at a time."""

import dataclasses
import json
import math
import warnings
from typing import Any, Literal, NamedTuple, Self

from . import _native
from ._errors import UsageError
from ._model import Model, Path, as_model
from ._settings import Settings, as_json

# Each kind of anchor under its native name, with the numbers that it takes.
_KINDS = {
    "reading": ("Reading", {"reference"}),
    "measured": ("Measured", {"gain", "offset"}),
    "calibrated": ("Calibrated", set()),
    "replaced": ("Replaced", set()),
    "not_drift": ("NotDrift", set()),
    "confirmed": ("Confirmed", set()),
    "withdrawn": ("Withdrawn", set()),
}


class Interval(NamedTuple):
    """A posterior mean, and the ends of its central interval."""

    mean: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Posterior:
    """What is believed about one channel, in its own units: `observed = gain * true + offset`."""

    gain: Interval
    offset: float
    bias: Interval
    """The error at the channel's mean in the reference."""
    p_drift: float
    verdict: Literal["healthy", "drifted", "suspect", "unknown", "process_change"]
    alarm: bool
    forecast: Interval
    """The bias that was predicted before the episode began."""
    conformal: Interval | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Alarm:
    """The beginning or the end of an incident."""

    kind: str
    channel: str | None
    raised: bool
    since_row: int
    """The step, counted from zero, at which the incident was raised."""
    bias: Interval | None
    gain: Interval | None
    due_in: float | None
    onset: float | None = None
    """When an incident that is being raised is estimated to have begun, on the scale of the steps' `time`."""
    message: str


for _public in (Interval, Posterior, Alarm):
    _public.__module__ = "undrift"


def _fields(native: dict[str, Any]) -> dict[str, Any]:
    return {name: Interval(**value) if isinstance(value, dict) else value for name, value in native.items()}


def _fact(kind: str, numbers: dict[str, float]) -> object:
    if kind not in _KINDS:
        raise UsageError(f"there is no kind of anchor `{kind}`. There are: {', '.join(_KINDS)}.")
    name, takes = _KINDS[kind]
    if not numbers.keys() <= takes or (takes and not numbers):
        raise UsageError(f"an anchor of the kind `{kind}` takes {' or '.join(sorted(takes)) or 'no value'}.")
    if kind == "reading":
        return {name: numbers["reference"]}
    return {name: {"gain": 1.0, "offset": 0.0} | numbers} if takes else name


class Corrector(_native.Corrector):
    """Corrects one device's observations inside a control loop, and learns from them.

    `settings` is a dict with a pipeline file's `correction`, `channels`, `alarms`, `anchors`, `fleet`, `particles`
    and `aforl`. `device` and `cohort` go on from where `undrift run --save-model` left them.

    With `background`, another thread learns, and `step` only applies the latest correction. Its time is then
    bounded, but its values depend on how far that thread has come.
    """

    __module__ = "undrift"

    def __init__(
        self,
        model: Model | Path,
        *,
        settings: Settings | None = None,
        device: str = "",
        cohort: str = "",
        background: bool = False,
    ) -> None:
        self._start(as_model(model)._native, as_json(settings), device, cohort, background)

    @property
    def model(self) -> Model:
        """The model that it was made with."""
        return Model(self._model())

    def anchor(
        self,
        kind: Literal["reading", "measured", "calibrated", "replaced", "not_drift", "confirmed", "withdrawn"],
        channel: str | None = None,
        *,
        time: float | None = None,
        reference: float | None = None,
        gain: float | None = None,
        offset: float | None = None,
        uncertainty: float | None = None,
        id: str | None = None,
    ) -> None:
        """Takes an outside fact about one channel, or about all. By default it holds at the last step."""
        values = {"time": time, "reference": reference, "gain": gain, "offset": offset, "uncertainty": uncertainty}
        numbers = {name: float(value) for name, value in values.items() if value is not None}
        for name, value in numbers.items():
            if not math.isfinite(value):
                raise UsageError(f"the anchor cannot be used: `{name}` is {value}. Give a finite number.")
        seconds, deviation = numbers.pop("time", self._time() or 0.0), numbers.pop("uncertainty", None)
        fact = _fact(kind, numbers)
        self._anchor(
            json.dumps({"id": id, "channel": channel, "seconds": seconds, "fact": fact, "uncertainty": deviation})
        )

    def posterior(self) -> dict[str, Posterior]:
        """What is believed now about each channel. It waits for a background thread to catch up."""
        posteriors = (
            Posterior(**_fields(one) | {"verdict": verdict}) for one, verdict in json.loads(self._posterior())
        )
        return dict(zip(self.model.channels, posteriors, strict=True))

    def take_alarms(self) -> list[Alarm]:
        """The alarms raised and cleared since the last call. It warns of anchors that waited and were of no use."""
        alarms, refusals = self._take_alarms_and_refusals()
        for refusal in refusals:
            warnings.warn(refusal, stacklevel=2)
        return [Alarm(**_fields(alarm) | {"kind": kind}) for alarm, kind in map(json.loads, alarms)]

    def __getstate__(self) -> bytes:
        return self._save()

    def __setstate__(self, saved: bytes) -> None:
        self._restore(saved)

    def __copy__(self) -> Self:
        copy = type(self).__new__(type(self))
        copy._copy(self)
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"Corrector({self.model!r})"

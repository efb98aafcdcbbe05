"""Wrappers for Gymnasium: one that corrects drift, and one that injects it.

Both carry their state from one episode to the next, as a sensor does. A reset with the same seed as the last
seeded one puts that state back, so that the episode repeats exactly.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, SupportsFloat, TypeVar

import gymnasium
import numpy as np
import pyarrow as pa
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from numpy.typing import ArrayLike, NDArray

from ._corrector import Corrector
from ._errors import UsageError
from ._model import Model, Path, as_model
from ._settings import Settings

__all__ = ["CorrectDrift", "InjectDrift", "record"]

_Env = gymnasium.Env[Any, Any]
_Floats = NDArray[np.float64]
_State = TypeVar("_State")


def _box(env: _Env, key: str | None) -> spaces.Box:
    space = env.observation_space
    if isinstance(space, spaces.Dict):
        if key not in space.spaces:
            raise UsageError(
                f"the observation is a dict. Give as `key` the one with the sensors: {', '.join(space.spaces)}."
            )
        space = space[key]
    elif key is not None:
        raise UsageError("the observation is no dict, so leave out `key`.")
    if not isinstance(space, spaces.Box) or len(space.shape) != 1 or not np.issubdtype(space.dtype, np.floating):
        raise UsageError(f"the observation must be a flat Box of floats, and is {space}.")
    return space


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}_{place}" for place in range(count)]


def _places(what: str, needed: list[str], names: Sequence[str] | None, size: int) -> NDArray[np.intp]:
    """Where the environment has each value that the model needs."""
    if names is None:
        names = _numbered(what, size) if set(needed) in (set(), set(_numbered(what, size))) else needed
    if len(names) != size or not set(needed) <= set(names):
        raise UsageError(
            f"the environment's {what} has {size} values, and the model needs {', '.join(needed)}. "
            f"Give `{what}s`, with a name for each of the {size} in their order."
        )
    return np.array([list(names).index(name) for name in needed], dtype=np.intp)


def _flat(action: Any) -> _Floats:
    return np.array(action, dtype=np.float64).ravel()


class _Sensing(gymnasium.Wrapper[Any, Any, Any, Any], Generic[_State]):
    """Changes the sensors' values, by a state that outlasts episodes."""

    def __init__(self, env: _Env, key: str | None, state: _State, changed: NDArray[Any]) -> None:
        super().__init__(env)
        self._key, self._state = key, state
        self._replay: tuple[int, _State] | None = None
        box = _box(env, key)
        low, high = box.low.copy(), box.high.copy()
        low[changed], high[changed] = -np.inf, np.inf
        self._box = spaces.Box(low, high, dtype=low.dtype.type)
        whole = env.observation_space
        self.observation_space = (
            spaces.Dict({**whole.spaces, str(key): self._box}) if isinstance(whole, spaces.Dict) else self._box
        )

    def _rewind(self, seed: int | None) -> None:
        if self._replay is not None and self._replay[0] == seed:
            self._state = copy.deepcopy(self._replay[1])
        elif seed is not None:
            self._replay = seed, copy.deepcopy(self._state)

    def _values(self, observation: Any) -> _Floats:
        return np.array(observation if self._key is None else observation[self._key], dtype=np.float64)

    def _observation(self, observation: Any, values: _Floats) -> Any:
        typed = values.astype(self._box.dtype)
        return typed if self._key is None else {**observation, self._key: typed}


def _correcting(settings: Settings | None) -> Settings | None:
    """Settings of the wrong shape are left for `Corrector` to refuse."""
    given = {} if settings is None else settings
    if not isinstance(given, Mapping) or not isinstance(correction := given.get("correction", {}), Mapping):
        return settings
    return {**given, "correction": {"mode": "correct", **correction}}


class CorrectDrift(_Sensing[Corrector], RecordConstructorArgs):
    """Gives the policy corrected observations; `info` gains `raw_observation` and `standard_errors`.

    `key` picks the sensors from a dict observation. `observations` and `actions` name the environment's values, in
    their order; they are not needed if `record` named them, or if they are in the model's order. The other
    arguments are those of `Corrector`, except that `correction.mode` is `correct` unless `settings` say otherwise:
    an environment's dynamics do not change.
    """

    def __init__(
        self,
        env: _Env,
        model: Model | Path,
        *,
        key: str | None = None,
        observations: Sequence[str] | None = None,
        actions: Sequence[str] | None = None,
        settings: Settings | None = None,
        device: str = "",
        cohort: str = "",
        background: bool = False,
    ) -> None:
        own: dict[str, Any] = {"settings": settings, "device": device, "cohort": cohort, "background": background}
        RecordConstructorArgs.__init__(self, model=model, key=key, observations=observations, actions=actions, **own)
        model = as_model(model)
        self._seen = _places("observation", model.observations, observations, _box(env, key).shape[0])
        action_size = int(np.prod(env.action_space.shape or ()))
        self._done = _places("action", model.actions, actions, action_size)
        super().__init__(
            env, key, Corrector(model, **{**own, "settings": _correcting(settings)}), self._seen[: len(model.channels)]
        )

    @property
    def corrector(self) -> Corrector:
        """For its posterior and its alarms, to give it anchors, or to freeze it."""
        return self._state

    @corrector.setter
    def corrector(self, corrector: Corrector) -> None:
        self._state, self._replay = corrector, None

    def _corrected(self, observation: Any, info: dict[str, Any], action: _Floats | None) -> tuple[Any, dict[str, Any]]:
        raw = self._values(observation)
        values, errors = raw.copy(), np.zeros_like(raw)
        values[self._seen], errors[self._seen] = self._state.step(raw[self._seen], action)
        return self._observation(observation, values), {**info, "raw_observation": raw, "standard_errors": errors}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._state.end_episode()
        self._rewind(seed)
        return self._corrected(*self.env.reset(seed=seed, options=options), None)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        taken = _flat(action)[self._done] if len(self._done) else None
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._corrected(observation, info, taken)
        return observation, reward, terminated, truncated, info


class InjectDrift(_Sensing[tuple[np.random.Generator | None, _Floats | None]], RecordConstructorArgs):
    """Makes the sensors report `gain * true + offset`; `info` gains `true_observation`, `gain` and `offset`.

    At each reset, the offsets and the log gains keep the share `persistence` of their last values, and take a
    random step. `offset` and `log_gain` are their standard deviations, for all values or for each; a value with
    neither stays exact. Without a `seed`, the drift takes that of the first reset.
    """

    def __init__(
        self,
        env: _Env,
        *,
        offset: ArrayLike = 0.0,
        log_gain: ArrayLike = 0.0,
        persistence: float = 0.9,
        key: str | None = None,
        seed: int | None = None,
    ) -> None:
        RecordConstructorArgs.__init__(
            self, offset=offset, log_gain=log_gain, persistence=persistence, key=key, seed=seed
        )
        size, sizes = _box(env, key).shape, [np.asarray(one, dtype=np.float64) for one in (offset, log_gain)]
        if any(one.shape not in ((), size) or not np.all(np.isfinite(one) & (one >= 0)) for one in sizes):
            raise UsageError(f"`offset` and `log_gain` must each be one deviation or {size[0]}, all zero or more.")
        if not 0 <= persistence <= 1:
            raise UsageError("`persistence` must be from 0 to 1.")
        self._sizes, self._persistence = np.array([np.broadcast_to(one, size) for one in sizes]), persistence
        self._offset, self._gain = np.zeros(size), np.ones(size)
        drifts = np.asarray(self._sizes.any(axis=0))
        super().__init__(env, key, (None if seed is None else np.random.default_rng(seed), None), drifts)

    def _drifted(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        true = self._values(observation)
        facts = {"true_observation": true, "gain": self._gain.copy(), "offset": self._offset.copy()}
        return self._observation(observation, self._gain * true + self._offset), {**info, **facts}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._rewind(seed)
        random, last = self._state
        # A stream of its own, since the environment draws from the same seed.
        random = random or np.random.default_rng(seed).spawn(1)[0]
        step, kept = random.standard_normal(self._sizes.shape), self._persistence
        drift = step if last is None else kept * last + np.sqrt(1 - kept**2) * step
        self._state = random, drift
        self._offset, self._gain = drift[0] * self._sizes[0], np.exp(drift[1] * self._sizes[1])
        return self._drifted(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._drifted(observation, info)
        return observation, reward, terminated, truncated, info


def record(
    env: _Env,
    policy: Callable[[Any], Any],
    episodes: int,
    *,
    key: str | None = None,
    observations: Sequence[str] | None = None,
    actions: Sequence[str] | None = None,
    seed: int | None = None,
) -> pa.Table:
    """Logs episodes for `undrift.train`: `episode`, `time`, each observation, and the action that was then taken.

    Unless they are named, the columns are `observation_0`, `action_0` and so on.
    """
    sizes = _box(env, key).shape[0], int(np.prod(env.action_space.shape or ()))
    names = [*(observations or _numbered("observation", sizes[0])), *(actions or _numbered("action", sizes[1]))]
    if len({"episode", "time", *names}) != 2 + sum(sizes) or len(observations or names[: sizes[0]]) != sizes[0]:
        raise UsageError(f"give {sizes[0]} `observations` and {sizes[1]} `actions`, each with a name of its own.")
    numbers, rows = [], []
    for episode in range(episodes):
        observation, _ = env.reset(seed=seed if episode == 0 else None)
        has_ended = False
        while not has_ended:
            action = policy(observation)
            numbers.append(episode)
            rows.append(np.concatenate([observation if key is None else observation[key], _flat(action)]))
            observation, _, terminated, truncated, _ = env.step(action)
            has_ended = terminated or truncated
    columns = dict(zip(names, np.reshape(rows, (-1, len(names))).T, strict=True))
    return pa.table({"episode": pa.array(numbers, pa.int64()), "time": np.arange(len(numbers)), **columns})

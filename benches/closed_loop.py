"""Frozen controllers in Gymnasium: the return that undrift wins back, and what it does when the plant itself changes.

    PYTHONPATH=examples python benches/closed_loop.py

`examples/pointmaze.py` has the case of a drifting position.
"""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import pointmaze
from gymnasium.wrappers import TransformAction
from numpy.typing import NDArray
from pointmaze import Env

import undrift
from undrift.gym import CorrectDrift, InjectDrift, record

Policy = Callable[[Any], Any]
EPISODES = 200
WEAKER = 0.7
# The row and the column of an open cell that becomes a wall. The controller is not told.
NEW_WALL = (4, 2)


def swing_up(seed: int) -> Policy:
    """Pumps energy into the pendulum, and then balances it."""
    random = np.random.default_rng(seed)

    def act(seen: NDArray[np.float32]) -> NDArray[np.float32]:
        angle, rate = np.arctan2(seen[1], seen[0]), seen[2]
        lack = 15 * (1 - np.cos(angle)) - rate**2 / 2
        push = -6 * np.sin(angle) - 1.2 * rate if np.cos(angle) > 0.85 else 0.5 * lack * rate
        noisy = np.clip(push, -1, 1) + pointmaze.JITTER * random.standard_normal(1)
        return np.asarray(2 * np.clip(noisy, -1, 1), dtype=np.float32)

    return act


def weakened(env: Env) -> Env:
    return TransformAction(env, lambda action: WEAKER * action, env.action_space)


def report(name: str, env: Any, policy: Policy, key: str | None = None, means: Any = None) -> float:
    """Prints and returns the mean return. Given the reference's `means`, it also prints the intervals' coverage."""
    total, changed, covered = 0.0, [], []
    for episode in range(EPISODES):
        seen, _ = env.reset(seed=1000 + episode)
        has_ended = False
        while not has_ended:
            seen, reward, terminated, truncated, info = env.step(policy(seen))
            total, has_ended = total + float(reward), terminated or truncated
            values = seen[key] if key else seen
            changed.append(values != info.get("raw_observation", values))
        if means is not None:
            biases = (info["gain"] - 1) * means + info["offset"]
            posteriors = env.corrector.posterior().values()
            covered += [found.bias.low <= bias <= found.bias.high for found, bias in zip(posteriors, biases)]
    coverage = f", coverage {np.mean(covered):.1%}" if covered else ""
    print(f"  {name}: return {total / EPISODES:.3f}, values changed {np.mean(changed):.3%}{coverage}", flush=True)
    return total / EPISODES


def pendulum() -> None:
    def plain() -> Env:
        return gymnasium.make("Pendulum-v1")

    def drifting() -> Env:
        return InjectDrift(plain(), offset=[0.2, 0.2, 0.5], log_gain=0.1, seed=1)

    print("Pendulum")
    logs = record(plain(), swing_up(0), EPISODES, seed=0)
    model = undrift.train(logs, actions="action_0")
    means = np.array([np.mean(logs[name]) for name in model.channels])
    exact = report("exact sensors", plain(), swing_up(1))
    drifted = report("drift", drifting(), swing_up(1))
    corrected = report("drift, with undrift", CorrectDrift(drifting(), model), swing_up(1), means=means)
    print(f"  recovered {(corrected - drifted) / (exact - drifted):.1%}")
    report("exact sensors, with undrift", CorrectDrift(plain(), model), swing_up(1))
    report("a weaker motor", weakened(plain()), swing_up(1))
    report("a weaker motor, with undrift", CorrectDrift(weakened(plain()), model), swing_up(1))


def maze() -> None:
    print("PointMaze")
    usual: Any = pointmaze.maze()
    logs = record(usual, pointmaze.Controller(usual, pointmaze.JITTER, 0), EPISODES, key="observation", seed=0)
    model = undrift.train(logs, actions=["action_0", "action_1"])
    cells = copy.deepcopy(usual.unwrapped.maze.maze_map)
    cells[NEW_WALL[0]][NEW_WALL[1]] = 1
    changes: dict[str, Callable[[], Env]] = {
        "a weaker actuator": lambda: weakened(pointmaze.maze()),
        "a new wall": lambda: gymnasium.make(usual.spec, maze_map=cells),
    }
    for name, make in changes.items():
        for label, env in (name, make()), (f"{name}, with undrift", CorrectDrift(make(), model, key="observation")):
            report(label, env, pointmaze.Controller(usual, pointmaze.JITTER, 1), key="observation")


if __name__ == "__main__":
    pendulum()
    maze()

"""The time of one `Corrector` step from Python, beside a filterpy Kalman step of the same size.

    scripts/python benchmark

Both follow the same drifting sensors. The first case is a simulated station of 16 channels and 4 actions, with a linear
model. The second is PointMaze in closed loop, with the plant's dynamics.
"""

import json
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import pointmaze
from filterpy.kalman import KalmanFilter
from numpy.typing import NDArray

import undrift
from undrift.gym import CorrectDrift, InjectDrift, record

Floats = NDArray[np.float64]
Step = Callable[[Floats, Floats], object]
Episode = list[tuple[Floats, Floats]]
ROUNDS = 5
EPISODES = 20
ROWS = 1000
# A control loop leaves the background thread time between steps.
PAUSE_SECONDS = 1e-4


def kalman(channels: int, actions: int) -> tuple[Step, Callable[[], None]]:
    peer = KalmanFilter(dim_x=channels, dim_z=channels, dim_u=actions)
    peer.H, peer.B = np.eye(channels), np.zeros((channels, actions))

    def step(observation: Floats, action: Floats) -> None:
        peer.predict(u=action[:, None])
        peer.update(observation[:channels])

    return step, lambda: None


def ours(model: undrift.Model, background: bool) -> tuple[Step, Callable[[], None]]:
    corrector = undrift.Corrector(model, background=background, settings={"correction": {"mode": "correct"}})
    return corrector.step, corrector.end_episode


def microseconds(step: Step, end_episode: Callable[[], None], episodes: list[Episode]) -> list[float]:
    times = []
    for episode in episodes:
        for observation, action in episode:
            began = time.perf_counter()
            step(observation, action)
            ended = time.perf_counter()
            times.append(1e6 * (ended - began))
            while time.perf_counter() < ended + PAUSE_SECONDS:
                pass
        end_episode()
    return times


def station(binary: str) -> tuple[undrift.Model, list[Episode]]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--devices 4 --drifted 1 --episodes {EPISODES} --rows {ROWS} --pumps 2".split()
        subprocess.run([binary, "simulate", "--out", folder, *flags], check=True, capture_output=True)
        field = pd.read_parquet(pathlib.Path(folder, "field.parquet"))
        model = undrift.train(None, method="linear", settings=pathlib.Path(folder, "pipeline.toml"))
    device = field[field.device == field.device.max()]
    observations, actions = (
        np.ascontiguousarray(device[names], dtype=float) for names in (model.observations, model.actions)
    )
    rows = list(zip(observations, np.roll(actions, 1, axis=0), strict=True))
    return model, [rows[first : first + ROWS] for first in range(0, len(rows), ROWS)]


def maze() -> tuple[undrift.Model, list[Episode]]:
    """Records a closed loop. A corrector that is given the same readings and actions repeats it."""
    healthy = pointmaze.maze()
    logs = record(healthy, pointmaze.Controller(healthy, pointmaze.JITTER, 0), 100, key="observation", seed=0)
    model = undrift.train(logs, actions=["action_0", "action_1"], method="dynamics")
    drifting = InjectDrift(pointmaze.maze(), key="observation", offset=[pointmaze.OFFSET] * 2 + [0, 0], seed=1)
    env = CorrectDrift(drifting, model, key="observation")
    controller, episodes = pointmaze.Controller(env, pointmaze.JITTER, 1), []
    for number in range(EPISODES):
        seen, info = env.reset(seed=number)
        rows, has_ended = [(info["raw_observation"], np.zeros(2))], False
        while not has_ended:
            action = controller(seen)
            seen, _, _, has_ended, info = env.step(action)
            rows.append((info["raw_observation"], action.astype(float)))
        episodes.append(rows)
    return model, episodes


def compare(model: undrift.Model, episodes: list[Episode]) -> None:
    contenders = {
        "filterpy": lambda: kalman(len(model.channels), len(model.actions)),
        "undrift": lambda: ours(model, False),
        "undrift, background": lambda: ours(model, True),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, make in contenders.items():
            times[name] += microseconds(*make(), episodes)
    for name, own in times.items():
        figures = dict(zip(("median", "99%", "99.9%"), np.percentile(own, [50, 99, 99.9]).round(1), strict=True))
        ratio = np.median(times["filterpy"]) / np.median(own)
        print(name, json.dumps(figures), f"µs; filterpy's median is {ratio:.1f} times this")


def main() -> None:
    print("A station, with a linear model")
    compare(*station(sys.argv[1]))
    print("PointMaze, with the plant's dynamics")
    compare(*maze())


if __name__ == "__main__":
    main()

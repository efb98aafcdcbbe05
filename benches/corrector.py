"""The time of one `Corrector` step from Python, beside a filterpy Kalman step of the same size.

    scripts/python benchmark

Both follow the same simulated station, whose sensors drift: 16 channels, 4 actions and episodes of 1,000 rows.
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
from filterpy.kalman import KalmanFilter
from numpy.typing import NDArray

import undrift

Floats = NDArray[np.float64]
Step = Callable[[Floats, Floats], object]
ROUNDS = 5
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
    corrector = undrift.Corrector(model, background=background)
    return corrector.step, corrector.end_episode


def microseconds(step: Step, end_episode: Callable[[], None], rows: list[tuple[Floats, Floats]]) -> list[float]:
    times = []
    for number, (observation, action) in enumerate(rows, 1):
        began = time.perf_counter()
        step(observation, action)
        ended = time.perf_counter()
        times.append(1e6 * (ended - began))
        if number % ROWS == 0:
            end_episode()
        while time.perf_counter() < ended + PAUSE_SECONDS:
            pass
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--devices 4 --drifted 1 --episodes 20 --rows {ROWS} --pumps 2".split()
        subprocess.run([sys.argv[1], "simulate", "--out", folder, *flags], check=True, capture_output=True)
        field = pd.read_parquet(pathlib.Path(folder, "field.parquet"))
        model = undrift.train(None, method="linear", settings=pathlib.Path(folder, "pipeline.toml"))
    station = field[field.device == field.device.max()]
    observations, actions = (
        np.ascontiguousarray(station[names], dtype=float) for names in (model.observations, model.actions)
    )
    rows = list(zip(observations, np.roll(actions, 1, axis=0), strict=True))
    contenders = {
        "filterpy": lambda: kalman(len(model.channels), len(model.actions)),
        "undrift": lambda: ours(model, False),
        "undrift, background": lambda: ours(model, True),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, make in contenders.items():
            times[name] += microseconds(*make(), rows)
    for name, own in times.items():
        figures = dict(zip(("median", "99%", "99.9%"), np.percentile(own, [50, 99, 99.9]).round(1), strict=True))
        print(
            name,
            json.dumps(figures),
            f"µs; filterpy's median is {np.median(times['filterpy']) / np.median(own):.1f} times this",
        )


if __name__ == "__main__":
    main()

"""An outside forecaster supplies the prior.

    pip install ./python pandas
    undrift simulate --out fleet && python examples/outside_forecaster.py fleet

Suppose that a test bench measures each sensor after every episode; the simulated truth stands in for it. A forecaster
of your own predicts the next episode from those, and undrift starts each episode from that. This one is a random walk,
and is no better than undrift's own: yours pays where it knows what the logs do not, such as a maintenance plan.
"""

import json
import pathlib
import sys

import numpy as np
import pandas as pd

import undrift

# No forecast is surer than this, in sigmas and in log gain.
LEAST_DEVIATION = 0.01


def forecast(bench: pd.DataFrame, sigmas: pd.Series) -> pd.DataFrame:
    """Each sensor stays as it was, give or take its own steps so far. Only earlier episodes are used."""
    bench = bench.sort_values("episode")
    sensors, table = [bench.device, bench.channel], bench[["device", "episode", "channel"]].copy()
    for name, least in ("bias", LEAST_DEVIATION * bench.channel.map(sigmas)), ("log_gain", LEAST_DEVIATION):
        table[name] = bench[name].groupby(sensors).shift()
        steps = table[name].groupby(sensors).diff() ** 2
        table[f"{name}_sd"] = np.maximum(
            np.sqrt(steps.groupby(sensors).transform(lambda own: own.expanding().mean())), least
        )
    return table.dropna()


def main() -> None:
    folder = pathlib.Path(sys.argv[1])
    reference, field, truth, bench = (
        pd.read_parquet(folder / f"{name}.parquet") for name in ("reference", "field", "truth", "drift")
    )
    model = undrift.train(reference, actions=["speed_command", "valve_command"], trusted=["ambient_c"], method="linear")
    means, sigmas = reference[model.channels].mean(), reference[model.channels].std()
    bench["bias"] = (bench.gain - 1) * bench.channel.map(means) + bench.offset
    bench["log_gain"] = np.log(bench.gain)

    def error(values: pd.DataFrame) -> float:
        return float(np.sqrt((((values[model.channels] - truth[model.channels]) / sigmas) ** 2).mean(axis=None)))

    supplied = undrift.correct(field, model, forecasts=forecast(bench, sigmas))
    errors = {
        "raw": error(field),
        "own prior": error(undrift.correct(field, model).corrected),
        "supplied prior": error(supplied.corrected),
    }
    print(json.dumps(errors | {"forecasts used": supplied.summary["facts"]["forecasts_used"]}))


if __name__ == "__main__":
    main()

"""Every example runs, and says what is so."""

import json
import socket
import subprocess
import sys

import duckdb
import numpy as np
import pytest
from conftest import PROJECT, command, written


def example(name, *arguments):
    done = subprocess.run(
        [sys.executable, PROJECT / "examples" / name, *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_queries(fleet, field, monkeypatch):
    monkeypatch.chdir(fleet / "results")
    database = duckdb.connect()
    statements = database.extract_statements((PROJECT / "examples/queries.sql").read_text())
    *_, alarms, drifted, shares, raw = (database.execute(statement).df() for statement in statements)
    attention = json.loads((fleet / "results/run.json").read_text())["summary"]["attention"]
    assert set(zip(alarms.device, alarms.channel, alarms.kind)) == {
        (one["device"], one["channel"], one["kind"]) for one in attention
    }
    latest = written("posteriors", "end").groupby(["device", "channel"]).last().query("verdict == 'drifted'")
    assert list(drifted.bias) == list(latest.bias) != []
    assert shares.drifted.mean() == pytest.approx((written("posteriors", "end").verdict == "drifted").mean())
    np.testing.assert_allclose(raw.raw, field.sort_values(["device", "time"]).flow_m3h, rtol=1e-6)
    assert (raw.raw != raw.flow_m3h).any()


def test_an_outside_forecaster_supplies_the_prior(fleet):
    [errors] = example("outside_forecaster.py", fleet)
    assert errors["own prior"] != errors["supplied prior"] < 0.25 * errors["raw"]
    assert errors["forecasts used"] == 8 * 22


def two_free_ports():
    """The first of them. They lie below those that the system gives out by itself."""
    for port in range(19_000, 20_000, 2):
        try:
            with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", port + 1)):
                return port
        except OSError:
            continue
    raise AssertionError("no two ports are free")


@pytest.mark.services
def test_a_policy_acts_on_the_corrected_topic(fleet, tmp_path):
    port = two_free_ports()
    broker = [PROJECT / "scripts/broker", "start", "--dir", tmp_path / "broker", "--port", str(port)]
    subprocess.run(broker, check=True)
    try:
        command(
            fleet,
            f"run --input field.parquet --model model --out {tmp_path}/out --to kafka://127.0.0.1:{port}/corrected",
        )
        commands = example("policy_on_kafka.py", f"127.0.0.1:{port}", "corrected", "--patience", "10")
    finally:
        subprocess.run([broker[0], "stop", *broker[2:4]], check=True)
    rows = written(tmp_path / "out/corrected", "device", "time")
    rows["command"] = np.select([rows.flow_m3h < 45, rows.flow_m3h > 75], ["open", "throttle"], "hold")
    changes = rows[rows.command != rows.groupby("device").command.shift()]
    assert [(one["device"], one["command"]) for one in sorted(commands, key=lambda one: one["device"])] == list(
        zip(changes.device, changes.command)
    )
    assert changes.command.nunique() > 1


@pytest.mark.services
def test_the_wrapper_wins_back_return_in_pointmaze():
    """A short form of the published experiment."""
    [found] = example("pointmaze.py", "--episodes", "20", "--reference-episodes", "40")
    assert found["returns"]["drifted"] < 0.8 * found["returns"]["exact"]
    assert found["recovered"]["alone"] > 0.8
    assert found["changed"]["healthy"] < 0.001

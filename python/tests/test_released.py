"""Stored correctors of each format's version; see tests/all/released.rs."""

import gzip
import pickle

import pandas as pd
import pytest
from conftest import PROJECT

import undrift


def test_a_corrector_of_version_1_goes_on_in_mid_episode():
    folder = PROJECT / "tests/released/1"
    corrector, model = (
        pickle.loads(gzip.decompress((folder / "corrector.pickle.gz").read_bytes())),
        undrift.Model.load(folder / "model"),
    )
    row = pd.read_parquet(folder / "later.parquet").query("device == 'station-1'")[model.columns].to_numpy()[0]
    corrected, _ = corrector.push(row)
    assert row[: len(model.channels)] - corrected[: len(model.channels)] == pytest.approx([0, 15, 0], rel=0.25)


def test_a_corrector_of_version_1_keeps_its_model_and_its_open_alarm_through_another_pickle():
    folder = PROJECT / "tests/released/1"
    corrector = pickle.loads(gzip.decompress((folder / "corrector.pickle.gz").read_bytes()))
    corrector = pickle.loads(pickle.dumps(corrector))
    model = pickle.loads(pickle.dumps(undrift.Model.load(folder / "model")))
    assert corrector.model.hash == model.hash == "d11ff62bfc158768"
    corrector.take_alarms()
    for _, episode in pd.read_parquet(folder / "later.parquet").query("device == 'station-1'").groupby("episode"):
        corrector.end_episode()
        for row in episode[model.columns].to_numpy():
            corrected, _ = corrector.push(row)
            assert row[1] - corrected[1] == pytest.approx(15, rel=0.1)
    assert corrector.take_alarms() == []
    assert corrector.posterior()["flow_m3h"].alarm

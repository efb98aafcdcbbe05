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

"""`train` and `correct` against the command line."""

import logging
import os
import pickle
import signal
import threading
import time

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROLES, command, written

import undrift

KINDS = [(pd.read_parquet, pd.DataFrame), (pl.read_parquet, pl.DataFrame), (pq.read_table, pa.Table)]


@pytest.mark.parametrize(("read", "kind"), KINDS)
def test_each_kind_of_table_gives_the_values_of_the_command_line(fleet, model, read, kind):
    trained = undrift.train(read(fleet / "reference.parquet"), method="linear", **ROLES)
    assert trained.hash == model.hash
    assert [channel["name"] for channel in trained.training["channels"]] == model.channels
    results = undrift.correct(read(fleet / "field.parquet"), trained)
    assert results.summary["rows_changed"] > 1000
    for name, order in (
        ("corrected", ["device", "time"]),
        ("posteriors", ["device", "end", "channel"]),
        ("alarms", ["id", "state"]),
    ):
        table = getattr(results, name)
        assert isinstance(table, kind)
        frame = (table if kind is pd.DataFrame else table.to_pandas()).sort_values(order, ignore_index=True)
        pd.testing.assert_frame_equal(
            frame, written(fleet / "results" / name, *order), check_exact=True, check_dtype=False
        )


def test_rows_come_back_in_their_order_with_their_index(model, field):
    expected = undrift.correct(field, model).corrected
    assert expected.time.equals(field.time)
    shuffled = field.sample(frac=1, random_state=0).astype({"device": "category"})
    shuffled.loc[shuffled.index[5], "time"] = pd.NaT
    results = undrift.correct(shuffled, model)
    assert list(results.corrected.index) == list(shuffled.index.delete(5))
    assert (len(results.rejected), results.rejected.source[0]) == (1, "the table")
    indexed = undrift.correct(field.set_index("time"), model).corrected
    pd.testing.assert_frame_equal(indexed, expected.set_index("time"))


def test_anchors_settings_hindsight_and_a_kept_folder(fleet, model, field, tmp_path):
    first = field.iloc[0]
    anchors = pd.DataFrame([{"device": first.device, "channel": "flow_m3h", "time": first.time, "kind": "calibrated"}])
    settings = {"correction": {"mode": "monitor"}, "channels": {"flow_m3h": {"tolerance": np.float32(2)}}}
    results = undrift.correct(field, fleet / "model", anchors=anchors, settings=settings, hindsight=True, out=tmp_path)
    assert (results.summary["facts"]["anchors_used"], results.summary["rows_changed"]) == (1, 0)
    assert set(results.episodes.method) == {"linear_hindsight"}
    assert "The sensor" in undrift.report(tmp_path).read_text()
    assert undrift.correct(fleet / "field.parquet", model).corrected.num_rows == len(field)


def test_errors_are_exceptions_with_the_messages_of_the_command_line(fleet, model, field, tmp_path):
    lacking = field.rename(columns={"flow_m3h": "flow"})
    lacking.to_parquet(tmp_path / "the table")
    said = command(tmp_path, f"run --model {fleet}/model --out out --input", "the table", check=False).stderr
    with pytest.raises(undrift.Error) as caught:
        undrift.correct(lacking, model)
    assert f"error: {caught.value}" == said.splitlines()[-1]
    with pytest.raises(ValueError, match="Did you mean `mode`"):
        undrift.correct(field, model, settings={"correction": {"mdoe": "monitor"}})
    with pytest.raises(undrift.UsageError, match="tolerance"):
        undrift.correct(field, model, settings={"channels": {"flow_m3h": {"tolerance": float("nan")}}})
    with pytest.raises(undrift.Error, match="cannot be read"):
        undrift.Model.load(tmp_path / "none")
    for wrong in 3, np.zeros((4, 4)), field.flow_m3h, pl.Series([1.0]), {"a": [1]}:
        with pytest.raises(TypeError, match="pandas, Polars or pyarrow"):
            undrift.correct(wrong, model)
    with pytest.raises(undrift.Error):
        undrift.train(field.iloc[:0])


def test_a_model_is_pickled_and_saved_whole(fleet, model, tmp_path):
    pickle.loads(pickle.dumps(model)).save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (fleet / "model").read_bytes()


def test_notes_go_to_the_log(model, field, caplog, capfd):
    with caplog.at_level(logging.INFO, "undrift"):
        undrift.correct(field, model, episode="", settings={"input": {"devices": [field.device[0], "nobody"]}})
    assert "no device named nobody" in caplog.text
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("work", ["train", "correct"])
def test_another_thread_runs_meanwhile_and_ctrl_c_ends_the_work(fleet, model, tmp_path, work):
    """The signal is sent by a Python thread, once it has seen the native one at work."""
    pipe, saved = tmp_path / "pipe", tmp_path / "saved"
    os.mkfifo(pipe)

    def interrupt():
        pipe.write_bytes((fleet / "reference.parquet").read_bytes())
        time.sleep(0 if work == "correct" else 1)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        if work == "train":
            undrift.train(pipe, settings={"belief": {"method": "bayes_forl", "networks": ["diffusion"]}}, **ROLES).save(
                saved
            )
        else:
            undrift.correct(pipe, model, settings={"fleet": {"save": saved}, "run": {"workers": 1}})
    assert not saved.exists()


def test_the_numbering_of_rows_is_no_column_of_the_users(model, field):
    one = field[field.device == field.device[0]].drop(columns="device").head(50).assign(undrift_row=7)
    assert list(undrift.correct(one, model).corrected.index) == list(one.index)


@pytest.mark.parametrize("files", [None, "parquet"])
def test_the_other_columns_of_a_pandas_frame_come_back_as_they_were(model, field, tmp_path, files):
    rows = field.head(6)
    others = {
        "serial": pd.array([2**53 + 1, None, -(2**62) - 1, 0, 1, 2], "Int64"),
        "count": pd.array([1, 2, 3, 4, 5, 6], "Int32"),
        "word": pd.array([2**64 - 1, None, 1, 2, 3, 4], "UInt64"),
        "backed": pd.array([2**53 + 1, None, 1, 2, 3, 4], "int64[pyarrow]"),
        "is_open": pd.array([True, None, False, True, True, True], "boolean"),
        "note": pd.array(["007", None, "", "b", "c", "d"], "string"),
        "shift": pd.Categorical(["late", None, "early", "late", "late", "late"], ["late", "night", "early"], True),
    }
    given = rows.assign(**others, loose=pd.Series([2**53 + 1, None, 1, 2, 3, 4], rows.index, object))
    corrected = undrift.correct(given, model, out=files and tmp_path).corrected
    pd.testing.assert_frame_equal(corrected[list(others)], given[list(others)], check_exact=True)
    assert corrected.loose.tolist() == [2**53 + 1, pd.NA, 1, 2, 3, 4]


@pytest.mark.parametrize("files", [None, "parquet"])
def test_the_other_columns_of_a_polars_frame_come_back_as_they_were(fleet, model, tmp_path, files):
    others = pl.DataFrame(
        {
            "note": ["007", None, "a text that is too long to lie within its view"],
            "raw": [b"\x00", b"", None],
            "labels": [["a", "b"], [], None],
            "origin": [{"site": "north", "line": 1}, {"site": None, "line": 2}, None],
            "serial": [2**53 + 1, None, 3],
            "shift": pl.Series(["late", "early", None], dtype=pl.Categorical),
            "crew": pl.Series(["b", "a", None], dtype=pl.Enum(["c", "b", "a"])),
        }
    )
    given = pl.read_parquet(fleet / "field.parquet").head(3).reverse().hstack(others)
    corrected = undrift.correct(given, model, out=files and tmp_path).corrected.select(others.columns)
    assert (corrected.schema, corrected.to_dicts()) == (others.schema, others.to_dicts())


def test_text_stays_text_in_a_folder_of_csv(model, field, tmp_path):
    given = field.head(3).assign(batch=["007", "010", None], land=["NA", "NO", "NZ"])
    corrected = undrift.correct(given, model, out=tmp_path, settings={"output": {"files": "csv"}}).corrected
    pd.testing.assert_frame_equal(corrected[["batch", "land"]], given[["batch", "land"]])

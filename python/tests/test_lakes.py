"""Files and tables of other writers: pyarrow's checksums and INT96, and the `deltalake` package."""

import datetime
import struct

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from conftest import command
from deltalake import DeltaTable, write_deltalake


@pytest.fixture
def logs(fleet):
    table = pq.read_table(fleet / "field.parquet").sort_by("time").slice(0, 3000)
    return table.set_column(table.column_names.index("time"), "time", table["time"].cast(pa.timestamp("us", "UTC")))


def run(fleet, folder, name, *more, check=True):
    line = f"run --model {fleet}/model --out out --set correction.mode=monitor --input"
    return command(folder, line, name, *more, check=check)


def assert_results_are(folder, expected):
    found = pq.read_table(folder / "out/corrected", columns=expected.column_names)

    def rows(table):
        return sorted(table.to_pylist(), key=lambda row: (row["device"], row["time"]))

    assert rows(found) == rows(expected)


def test_a_flipped_bit_in_a_page_with_a_checksum_stops_the_run(fleet, logs, tmp_path):
    path = tmp_path / "logs.parquet"
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(logs, path, write_page_checksum=True, **options)
    run(fleet, tmp_path, path.name)
    assert_results_are(tmp_path, logs)
    data = bytearray(path.read_bytes())
    # The lowest bit of the exponent, which doubles or halves the value.
    data[data.index(struct.pack("<d", logs["flow_m3h"][1500].as_py())) + 6] ^= 0x10
    path.write_bytes(data)
    done = run(fleet, tmp_path, path.name, "--overwrite", check=False)
    assert done.returncode == 1
    assert "logs.parquet is truncated or damaged" in done.stderr
    assert "checksum" in done.stderr


def test_int96_whose_writer_says_that_it_has_no_zone_is_local_time(fleet, logs, tmp_path):
    local = logs.set_column(logs.column_names.index("time"), "time", logs["time"].cast(pa.timestamp("us")))
    pq.write_table(local, tmp_path / "logs.parquet", use_deprecated_int96_timestamps=True)
    run(fleet, tmp_path, "logs.parquet", "--set", "input.zone=+02:00")
    first = pc.min(pq.read_table(tmp_path / "out/corrected")["time"]).as_py()
    assert first == logs["time"][0].as_py() - datetime.timedelta(hours=2)


@pytest.mark.parametrize("partitions", [[], ["device", "line", "bay"]])
def test_a_delta_table_gives_the_rows_that_its_own_reader_does(fleet, logs, tmp_path, partitions):
    lines = pa.array([[1, 12, None][row % 3] for row in range(len(logs))])
    bays = pa.array([["01", "a b/c%20=é"][row % 2] for row in range(len(logs))])
    logs = logs.append_column("line", lines).append_column("bay", bays)
    path = tmp_path / "table"

    def append(part):
        settings = {"delta.logRetentionDuration": "interval 0 days"}
        write_deltalake(
            path, logs.slice(500 * part, 500), mode="append", partition_by=partitions, configuration=settings
        )

    def check(*more):
        run(fleet, tmp_path, "table", *more)
        assert_results_are(tmp_path, DeltaTable(path).to_pyarrow_table(engine="datafusion"))

    append(0)
    append(1)
    DeltaTable(path).optimize.compact()
    DeltaTable(path).delete("episode = 0 and flow_m3h > 50")
    DeltaTable(path).create_checkpoint()
    DeltaTable(path).cleanup_metadata()
    assert not (path / "_delta_log" / f"{0:020}.json").exists()
    append(2)
    check()
    append(3)
    DeltaTable(path).optimize.compact()
    append(4)
    DeltaTable(path).create_checkpoint()
    check()
    DeltaTable(path).update({"flow_m3h": "0.5"}, predicate="episode = 1")
    assert "rewrote some of them" in run(fleet, tmp_path, "table", check=False).stderr
    check("--overwrite")


def test_deletion_vectors_are_no_obstacle_until_there_is_one(fleet, logs, tmp_path):
    write_deltalake(tmp_path / "table", logs, configuration={"delta.enableDeletionVectors": "true"})
    assert "deletionVectors" in DeltaTable(tmp_path / "table").protocol().reader_features
    run(fleet, tmp_path, "table")
    assert_results_are(tmp_path, logs)

"""The Bytewax dataflow, with a filter for each device. Rows travel in blocks, and not one by one.

flow.py DYNAMICS FORM FILE_OR_TOPIC FOLDER PROCESS PROCESSES
"""

import pathlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import bytewax.operators as op
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from bytewax.connectors.kafka import KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition
from bytewax.outputs import DynamicSink, StatelessSinkPartition
from bytewax.run import cli_main
from kalman import FORMS, Dynamics, Floats, Integers, Textbook

CHUNK_ROWS = 131_072
MESSAGES = 20_000
FIRST_PORT = 19301
# A device's episodes, times in milliseconds, and values.
Block = tuple[Integers, Integers, Floats]
Keyed = tuple[str, Block]


def by_device(rows: pa.RecordBatch, columns: list[str]) -> Iterator[Keyed]:
    devices = rows["device"].dictionary_encode()
    order = np.argsort(devices.indices.to_numpy(), kind="stable")
    ends = np.cumsum(np.bincount(devices.indices.to_numpy()))[:-1]
    times = rows["time"].cast(pa.timestamp("ms", "UTC")).cast(pa.int64())
    arrays = rows["episode"].to_numpy(), times.to_numpy(), rows.select(columns).to_tensor().to_numpy()
    blocks = zip(*(np.split(array[order], ends) for array in arrays), strict=True)
    return zip(devices.dictionary.to_pylist(), blocks, strict=True)


class Reader(StatefulSourcePartition):
    def __init__(self, path: str) -> None:
        self.batches = pq.ParquetFile(path).iter_batches(CHUNK_ROWS)

    def next_batch(self) -> list[pa.RecordBatch]:
        return [next(self.batches)]

    def snapshot(self) -> None:
        pass


class File(FixedPartitionedSource):
    def __init__(self, path: str) -> None:
        self.path = path

    def list_parts(self) -> list[str]:
        return [self.path]

    def build_part(self, step_id: str, for_part: str, resume_state: Any) -> Reader:
        return Reader(for_part)


class Writer(StatelessSinkPartition):
    def __init__(self, path: pathlib.Path, columns: list[str]) -> None:
        keys = {"device": pa.string(), "episode": pa.int64(), "time": pa.timestamp("ms", "UTC")}
        schema = pa.schema(keys | dict.fromkeys(columns, pa.float64()))
        self.file = pq.ParquetWriter(path, schema, use_dictionary=["device", "episode"], write_statistics=False)

    def write_batch(self, items: list[Keyed]) -> None:
        if items:
            names, blocks = zip(*items, strict=True)
            episodes, times, values = map(np.concatenate, zip(*blocks, strict=True))
            devices = pa.array(names).take(np.repeat(np.arange(len(names)), [len(block[0]) for block in blocks]))
            self.file.write_table(pa.table([devices, episodes, times, *values.T.copy()], schema=self.file.schema))

    def close(self) -> None:
        self.file.close()


class Folder(DynamicSink):
    def __init__(self, path: pathlib.Path, columns: list[str]) -> None:
        self.path, self.columns = path, columns

    def build(self, step_id: str, worker_index: int, worker_count: int) -> Writer:
        self.path.mkdir(exist_ok=True)
        return Writer(self.path / f"{worker_index}.parquet", self.columns)


def parsed(messages: list[Any]) -> list[pa.RecordBatch]:
    return (
        [pa.RecordBatch.from_struct_array(pa.array([orjson.loads(one.value) for one in messages]))] if messages else []
    )


def dataflow(dynamics: Dynamics, form: str, source: str, out: pathlib.Path) -> Dataflow:
    flow, columns = Dataflow("drift"), dynamics.channels + dynamics.actions

    def correct(state: Textbook | None, block: Block) -> tuple[Textbook, Block]:
        state, (episodes, times, values) = state or FORMS[form](dynamics), block
        return state, (episodes, times, np.c_[state.correct(values, episodes), values[:, len(dynamics.channels) :]])

    if source.startswith("kafka://"):
        broker, topic = source.removeprefix("kafka://").split("/")
        messages = op.input("read", flow, KafkaSource([broker], [topic], tail=False, batch_size=MESSAGES))
        batches = op.flat_map_batch("parse", messages, parsed)
    else:
        batches = op.input("read", flow, File(source))
    blocks = op.flat_map("split", batches, lambda rows: by_device(rows, columns))
    op.output("write", op.stateful_map("correct", blocks, correct), Folder(out, columns))
    return flow


if __name__ == "__main__":
    law, form, source, out, process, processes = sys.argv[1:]
    cli_main(
        dataflow(pickle.loads(pathlib.Path(law).read_bytes()), form, source, pathlib.Path(out)),
        process_id=int(process),
        addresses=[f"127.0.0.1:{FIRST_PORT + number}" for number in range(int(processes))],
    )

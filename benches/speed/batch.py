"""The batch script: Polars reads and writes, and NumPy steps all devices' filters together.

batch.py DYNAMICS FORM FILE FOLDER
"""

import concurrent.futures
import pathlib
import pickle
import sys

import numpy as np
import polars as pl
from kalman import FORMS, NO_EPISODE, Dynamics

CHUNK_ROWS = 131_072


def main(dynamics: Dynamics, form: str, source: str, out: pathlib.Path) -> None:
    out.mkdir()
    devices = pl.Enum(pl.scan_parquet(source).select(pl.col("device").unique()).collect()["device"])
    columns, count = dynamics.channels + dynamics.actions, len(devices.categories)
    filters = FORMS[form](dynamics, (count,))
    place = pl.int_range(pl.len()).over("device") * count + pl.col("device").cast(devices).to_physical()
    with concurrent.futures.ThreadPoolExecutor(1) as writer:
        writing = None
        for number, rows in enumerate(pl.scan_parquet(source).collect_batches(chunk_size=CHUNK_ROWS // count * count)):
            places = rows.select(place).to_series().to_numpy()
            steps = int(places.max()) // count + 1
            values, episodes = np.zeros((steps * count, len(columns))), np.full(steps * count, NO_EPISODE)
            values[places], episodes[places] = rows.select(columns).to_numpy(order="c"), rows["episode"].to_numpy()
            corrected = filters.correct(values.reshape(steps, count, -1), episodes.reshape(steps, count))
            rows = rows.with_columns(pl.from_numpy(corrected.reshape(steps * count, -1)[places], dynamics.channels))
            if writing:
                writing.result()
            writing = writer.submit(
                rows.write_parquet, out / f"{number}.parquet", compression="snappy", statistics=False
            )
        if writing:
            writing.result()


if __name__ == "__main__":
    main(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()), sys.argv[2], sys.argv[3], pathlib.Path(sys.argv[4]))

"""Writes the stored files of a new format version; see tests/all/released.rs.

make.py UNDRIFT FOLDER, with the Python package of the same build installed.
"""

import gzip
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile

import polars as pl

import undrift

ACTIONS = ["speed_command", "valve_command"]
COLUMNS = ["device", "episode", "time", "speed_rpm", "flow_m3h", "current_a", *ACTIONS]
PIPELINE = 'version = 1\nmodel = "model"\n\n[input]\npaths = ["logs"]\n\n[output]\ndir = "out"\n'

command, folder = pathlib.Path(sys.argv[1]).resolve(), pathlib.Path(sys.argv[2])
(folder / "logs").mkdir(parents=True)
os.chdir(folder)


def run(line):
    subprocess.run([command, *line.split()], check=True)


with tempfile.TemporaryDirectory() as fleet:
    run(f"simulate --out {fleet} --devices 2 --episodes 12 --rows 64 --drifted 0")
    reference, field = (pl.read_parquet(f"{fleet}/{name}.parquet", columns=COLUMNS) for name in ("reference", "field"))
    reference.write_parquet(f"{fleet}/few.parquet")
    run(
        f"train {fleet}/few.parquet --model model --actions {','.join(ACTIONS)} --method bayes_forl --set belief.steps=300"
    )

is_first, is_earlier = pl.col("device") == "station-1", pl.col("episode") < 10
field = field.with_columns(pl.col("flow_m3h") + 15 * (is_first & (pl.col("episode") >= 3)))
field.filter(is_earlier).write_parquet("logs/earlier.parquet")
field.filter(~is_earlier).write_parquet("later.parquet")
pathlib.Path("pipeline.toml").write_text(PIPELINE)
run("run pipeline.toml")

model = undrift.Model.load("model")
corrector = undrift.Corrector(model)
*whole, last = field.filter(is_first & is_earlier).partition_by("episode")
for episode in whole:
    for row in episode.select(model.columns).to_numpy():
        corrector.push(row)
    corrector.end_episode()
for row in last.head(40).select(model.columns).to_numpy():
    corrector.push(row)
pathlib.Path("corrector.pickle.gz").write_bytes(gzip.compress(pickle.dumps(corrector), mtime=0))

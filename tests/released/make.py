"""Writes the stored files of a format version, from simulated data; see tests/all/released.rs.

    make.py UNDRIFT tests/released/VERSION

It needs the Python package of the same build, and python/requirements-dev.txt. A case whose folder is there
already is left alone, since released files are never written again.

| Folder     | Holds                                                                                    |
|------------|------------------------------------------------------------------------------------------|
| .          | A model with a network, a finished run on files, and a corrector pickled in mid-episode. |
| models     | A linear model, and the one that `--save-model` made of it.                              |
| stream     | A run on Kafka topics of rows and anchors, stopped in mid-episode with rows held back.   |
| anchors    | A run on files with anchors: some used, some waiting, one for a device without rows.     |
| long       | A run on readings in long form from standard input, stopped amid the readings of a row.  |
| survey     | Hindsight, stopped in its first pass.                                                    |
| backfill   | Hindsight, stopped in its second pass.                                                   |
| matrices   | A run on files in which two channels are mixed and one is reversed.                      |
"""

import contextlib
import gzip
import itertools
import json
import pathlib
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile

import numpy as np
import polars as pl
from confluent_kafka import Producer

ACTIONS = ["speed_command", "valve_command"]
CHANNELS = ["speed_rpm", "flow_m3h", "current_a"]
COLUMNS = ["device", "episode", "time", *CHANNELS, *ACTIONS]
ROWS = 64
BIAS = 15
LINEAR = "../models/linear"

IS_FIRST = pl.col("device") == "station-1"
EPISODE = pl.col("episode")
ROW = pl.int_range(pl.len()).over("device")


def run(line):
    subprocess.run([command, *line.split()], check=True)


def stop(line, when, stdin=""):
    """Stops a run at its first checkpoint for which `when` holds."""
    arguments = [command, *line.split(), "--log", "json"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(arguments, text=True, **pipes) as process:
        process.stdin.write(stdin)
        process.stdin.flush()
        for event in map(json.loads, process.stderr):
            if event["event"] == "checkpoint" and when(event):
                process.send_signal(signal.SIGTERM)
                break
        process.stdout.read()


def write_pipeline(model, tables='[input]\npaths = ["logs"]\n'):
    pathlib.Path("pipeline.toml").write_text(f'version = 1\nmodel = "{model}"\n\n{tables}\n[output]\ndir = "out"\n')


def write_logs(log, is_earlier):
    log.filter(is_earlier).write_parquet("logs/earlier.parquet", mkdir=True)
    log.filter(~is_earlier).write_parquet("later.parquet")


def train(reference, flags):
    reference.write_parquet(scratch / "reference.parquet")
    run(f"train {scratch}/reference.parquet {flags}")


def time_of(episode, row=0):
    return field.filter(IS_FIRST & (EPISODE == episode))["time"][row].isoformat()


def rounded(log):
    return log.with_columns(pl.col(pl.Float64).round(3))


def files():
    import undrift

    train(reference, f"--model model --actions {','.join(ACTIONS)} --method bayes_forl --set belief.steps=300")
    write_logs(field, EPISODE < 10)
    write_pipeline("model")
    run("run pipeline.toml")

    model = undrift.Model.load("model")
    corrector = undrift.Corrector(model)
    *whole, last = field.filter(IS_FIRST & (EPISODE < 10)).partition_by("episode")
    for episode in whole:
        for row in episode.select(model.columns).to_numpy():
            corrector.push(row)
        corrector.end_episode()
    for row in last.head(40).select(model.columns).to_numpy():
        corrector.push(row)
    pathlib.Path("corrector.pickle.gz").write_bytes(gzip.compress(pickle.dumps(corrector), mtime=0))


def models():
    train(reference, f"--model linear --actions {','.join(ACTIONS)} --method linear")
    run(f"run --input ../logs --model linear --out {scratch}/saved --save-model saved")


def stream():
    """Each station has a partition. The first start corrects 9 episodes and 20 rows, and the second holds 10 more."""
    producer = Producer({"test.mock.num.brokers": 1})
    (broker,) = producer.list_topics(timeout=30).brokers.values()
    log = rounded(field).with_columns(start=(ROW >= 9 * ROWS + 20).cast(int) + (ROW >= 9 * ROWS + 30))
    messages = log.select(
        "start",
        topic=pl.lit("rows"),
        partition=(~IS_FIRST).cast(int),
        position=ROW,
        key="device",
        timestamp=pl.col("time").dt.epoch("ms"),
        payload=pl.struct(pl.exclude("start", "time"), time=pl.col("time").dt.epoch("ms")).struct.json_encode(),
    )
    waiting = {"channel": "current_a", "time": time_of(11), "kind": "measured", "offset": 2, "id": "check"}
    anchor = (0, "anchors", 0, 0, "station-2", messages["timestamp"][0], json.dumps(waiting))
    messages = pl.concat([pl.DataFrame([anchor], messages.schema, orient="row"), messages])
    messages.write_parquet("messages.parquet")
    write_pipeline(LINEAR, "[input]\ndedupe = true\n\n[anchors]\nrows_kept = 32\n")
    topics = f"kafka://{broker.host}:{broker.port}"
    line = f"run pipeline.toml --input {topics}/rows --anchors {topics}/anchors --set checkpoint.keep=1"
    line += " --set checkpoint.interval=3s"

    def send(start):
        for _, topic, partition, _, key, timestamp, payload in messages.filter(start=start).rows():
            producer.produce(topic, payload, key, partition, timestamp=timestamp)
        producer.flush()

    send(0)
    stop(line, lambda event: event["rows_in"] == log.filter(start=0).height)
    send(1)
    # Rows that are held count nowhere yet. They are in the checkpoint after the one that a start begins with.
    checkpoints = itertools.count()
    stop(f"{line} --set stream.reorder=1h", lambda _: next(checkpoints) == 1)


def anchors():
    """The first station is put right in episode 11. The second's flow is 15 higher by nature, and not by drift."""
    is_higher = ~IS_FIRST
    is_repaired = IS_FIRST & (EPISODE >= 11)
    write_logs(field.with_columns(pl.col("flow_m3h") + BIAS * is_higher - BIAS * is_repaired), EPISODE < 10)
    pathlib.Path("anchors.csv").write_text(
        f"""device,channel,time,kind,id,offset,received
station-1,flow_m3h,{time_of(5)},measured,used,{BIAS},
station-2,flow_m3h,{time_of(2, 40)},not_drift,nature,,
station-1,flow_m3h,{time_of(11)},calibrated,ahead,,
station-2,current_a,{time_of(9)},measured,unreceived,2,{time_of(11)}
station-2,speed_rpm,{time_of(11)},measured,mistaken,500,
station-3,current_a,{time_of(10)},measured,no-rows,2,
"""
    )
    write_pipeline(LINEAR, '[input]\npaths = ["logs"]\n\n[anchors]\npaths = ["anchors.csv"]\n')
    run("run pipeline.toml")


def long():
    """Two of the first station's five readings of the row 9 x 64 + 20 have come."""
    log = rounded(field).with_columns(pl.col("time").dt.epoch("ms"), row=ROW)
    readings = log.unpivot(index=["device", "episode", "time", "row"], variable_name="tag")
    readings = readings.sort("row", "device", maintain_order=True).drop("row").with_row_index("position")
    earlier = (9 * ROWS + 20) * 2 * 5 + 2
    lines = readings.select("position", line=pl.struct(pl.exclude("position")).struct.json_encode())
    lines[earlier:].write_parquet("later.parquet")
    write_pipeline(LINEAR, '[input]\npaths = ["-"]\ntag = "tag"\nvalue = "value"\n')
    text = "".join(f"{line}\n" for line in lines["line"][:earlier])
    flags = "--set checkpoint.interval=500ms --set checkpoint.keep=1"
    stop(f"run pipeline.toml {flags}", lambda event: event["rows_in"] >= 2 * (9 * ROWS + 19), text)


def hindsight(interrupt, is_wanted):
    """With a reading that no row is near, which is refused. A signal may come late, so this tries again."""
    rounded(field).write_parquet("logs/all.parquet", mkdir=True)
    pathlib.Path("anchors.csv").write_text(
        "device,channel,time,kind,reference\nstation-2,flow_m3h,2001-01-01T00:00:00Z,reading,50\n"
    )
    tables = '[input]\npaths = ["logs"]\n\n[anchors]\npaths = ["anchors.csv"]\n\n[correction]\nhindsight = true\n'
    write_pipeline(LINEAR, tables)
    for _ in range(50):
        shutil.rmtree("out", ignore_errors=True)
        interrupt("run pipeline.toml --set checkpoint.keep=1")
        summary = json.loads(pathlib.Path("out/run.json").read_text())["summary"]
        if summary["stopped"] and is_wanted(summary):
            return
    sys.exit("hindsight was never stopped at the right moment")


def survey():
    def interrupt(line):
        stop(f"{line} --set checkpoint.interval=1ms", lambda event: event["devices"] == 2)

    hindsight(interrupt, lambda summary: summary["rows_out"] == 0 and summary["facts"]["anchors_rejected"] == 1)


def backfill():
    def interrupt(line):
        # The run cannot get far ahead of a pipe that nobody reads.
        with subprocess.Popen([command, *line.split(), "--to", "-"], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            process.stdout.read()

    hindsight(interrupt, lambda summary: 8 * ROWS < summary["rows_out"] < field.height)


def platform(devices, episodes, seed):
    """Three axes, each of which follows a command of its own."""
    random = np.random.default_rng(seed)
    axes, commands, rows = np.zeros(3), np.zeros(3), []
    for device, episode, row in np.ndindex(devices, episodes, 120):
        axes = axes + np.array([0.15, 0.2, 0.25]) * (1.3 * commands - axes) + 0.03 * random.normal(size=3)
        commands = 0.85 * commands + 0.5 * random.normal(size=3)
        read = 5 + axes + 0.01 * random.normal(size=3)
        rows.append((f"platform-{device}", episode, 200 * episode + row, *read, *commands))
    return rounded(pl.DataFrame(rows, ["device", "episode", "time", *"xyzabc"], orient="row"))


def matrices():
    """From episode 2 on, x and y are turned by 30 degrees and z is reversed. `true_x` and so on hold the truth."""
    write_pipeline(
        "model", '[input]\npaths = ["logs"]\n\n[gains]\nblocks = [["x", "y"]]\n\n[channels.z]\nreversible = true\n'
    )
    train(platform(4, 8, 1), "--pipeline pipeline.toml --actions a,b,c --method linear")
    x, y, z = (pl.col(axis) - 5 for axis in "xyz")
    read = {"x": 0.866 * x - 0.5 * y, "y": 0.5 * x + 0.866 * y, "z": -z}
    log = platform(1, 8, 2).with_columns(
        pl.col("x", "y", "z").name.prefix("true_"),
        **{axis: pl.when(EPISODE >= 2).then(5 + value).otherwise(axis) for axis, value in read.items()},
    )
    write_logs(rounded(log), EPISODE < 6)
    run("run pipeline.toml")


command = pathlib.Path(sys.argv[1]).resolve()
root = pathlib.Path(sys.argv[2]).resolve()
with tempfile.TemporaryDirectory() as name:
    scratch = pathlib.Path(name)
    run(f"simulate --out {scratch}/fleet --devices 2 --episodes 12 --rows {ROWS} --drifted 0")
    reference = pl.read_parquet(scratch / "fleet/reference.parquet", columns=COLUMNS)
    field = pl.read_parquet(scratch / "fleet/field.parquet", columns=COLUMNS)
    field = field.with_columns(pl.col("flow_m3h") + BIAS * (IS_FIRST & (EPISODE >= 3)))
    for case in files, models, stream, anchors, long, survey, backfill, matrices:
        folder = root if case is files else root / case.__name__
        if not folder.exists():
            folder.mkdir()
            with contextlib.chdir(folder):
                case()

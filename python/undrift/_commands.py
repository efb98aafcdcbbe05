"""`train`, `correct` and `report`: the command line's work, on tables."""

import contextlib
import dataclasses
import json
import logging
import os
import pathlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from . import _native, _tables
from ._errors import Error
from ._model import Model, Path, as_model
from ._settings import Settings, as_json, given, names

LOG = logging.getLogger("undrift")
TABLES = ("corrected", "corrections", "posteriors", "episodes", "alarms", "rejected")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Results:
    """The six tables of a run, each of the same kind as the logs were, and its summary."""

    __module__ = "undrift"

    corrected: Any
    """The accepted rows, in the order of the table that was given, and with its index."""
    corrections: Any
    posteriors: Any
    episodes: Any
    alarms: Any
    rejected: Any
    summary: dict[str, Any]
    """What `undrift run --json` prints."""

    def __repr__(self) -> str:
        return f"Results({', '.join(f'{name}: {len(getattr(self, name))} rows' for name in TABLES)})"


class _Work:
    """A job, and a folder for the files that it needs."""

    def __init__(self, folder: str) -> None:
        self.job, self.folder = _native.Job(), pathlib.Path(folder)
        # Of the table whose rows are numbered.
        self.text_columns: list[str] = []

    def inputs(self, logs: Any, name: str, *, numbered: bool = False) -> list[str] | None:
        if logs is None or (paths := _tables.as_paths(logs)) is not None:
            return None if logs is None else paths
        table, path = _tables.as_arrow(logs, f"the {name}"), str(self.folder / f"the {name}")
        if numbered:
            self.text_columns = _tables.text_columns(table.schema)
        self.job.spool((_tables.numbered(table) if numbered else table).to_reader(max_chunksize=65536), path)
        return [path]

    def plain(self, text: str) -> str:
        """A table's copy is called by its name alone."""
        return text.replace(f"{self.folder}{os.sep}", "")

    def result(self, text: str) -> dict[str, Any]:
        result: dict[str, Any] = json.loads(
            text.replace(json.dumps(f"{self.folder}{os.sep}", ensure_ascii=False)[1:-1], "")
        )
        return result


@contextlib.contextmanager
def _work() -> Iterator[_Work]:
    with tempfile.TemporaryDirectory(prefix="undrift-") as folder:
        work = _Work(folder)
        try:
            yield work
        except Error as error:
            raise type(error)(work.plain(str(error))) from None
        finally:
            for line in map(json.loads, work.job.take_log()):
                LOG.log(logging.INFO if line["level"] == "info" else logging.WARNING, "%s", work.plain(line["message"]))


def _layers(settings: Settings | Path | None, arguments: Settings) -> tuple[str | None, list[str]]:
    if isinstance(settings, str | os.PathLike):
        return os.fspath(settings), [as_json(arguments)]
    return None, [as_json(settings), as_json(arguments)]


def train(
    logs: Any,
    *,
    channels: Sequence[str] | None = None,
    actions: Sequence[str] | None = None,
    trusted: Sequence[str] | None = None,
    device: str | None = None,
    episode: str | None = None,
    time: str | None = None,
    method: Literal["auto", "linear", "dynamics", "bayes_forl", "aforl"] | None = None,
    anchors: Any = None,
    settings: Settings | Path | None = None,
) -> Model:
    """Learns healthy behaviour, as `undrift train` does with the flags of these names.

    `logs` and `anchors` are pandas, Polars or pyarrow tables, or paths. `settings` is a pipeline file, or a dict
    nested as one is; the other arguments beat it.
    """
    with _work() as work:
        roles = given(channels=names(channels), actions=names(actions), trusted=names(trusted))
        arguments = {
            "model": work.folder / "model",
            "train": given(reference=work.inputs(logs, "table")) | roles,
            "input": given(device=device, episode=episode, time=time),
            "belief": given(method=method),
            "anchors": given(paths=work.inputs(anchors, "anchors")),
        }
        training = work.result(work.job.train(*_layers(settings, arguments)))
        del training["model"]
        return Model(_native.Model.load(work.folder / "model"), training)


def correct(
    logs: Any,
    model: Model | Path,
    *,
    anchors: Any = None,
    forecasts: Any = None,
    hindsight: bool | None = None,
    device: str | None = None,
    episode: str | None = None,
    time: str | None = None,
    out: Path | None = None,
    overwrite: bool | None = None,
    settings: Settings | Path | None = None,
) -> Results:
    """Corrects logs, as `undrift run` does with the flags of these names.

    Tables and `settings` are as for `train`. With `out`, the results are also kept in that folder, for `report`.
    """
    with _work() as work:
        as_model(model).save(work.folder / "model")
        folder = work.folder / "results" if out is None else pathlib.Path(out)
        arguments = {
            "model": work.folder / "model",
            "input": given(paths=work.inputs(logs, "table", numbered=True), device=device, episode=episode, time=time),
            "anchors": given(paths=work.inputs(anchors, "anchors")),
            "fleet": given(forecasts=work.inputs(forecasts, "forecasts")),
            "correction": given(hindsight=hindsight),
            "output": given(dir=folder, overwrite=overwrite, files="arrow" if out is None else None),
        }
        summary = work.result(work.job.run(*_layers(settings, arguments)))
        is_table = _tables.as_paths(logs) is None
        tables = {name: _tables.read(folder / name, work.text_columns) for name in TABLES}
        tables["rejected"] = _tables.without_prefix(tables["rejected"], "source", f"{work.folder}{os.sep}")
        return Results(**{name: _tables.like(table, logs, is_table) for name, table in tables.items()}, summary=summary)


def report(folder: Path, *, out: Path | None = None, devices: Sequence[str] | None = None) -> pathlib.Path:
    """Writes the report of the results in a folder, as `undrift report` does, and returns its path."""
    with _work() as work:
        written = work.job.report(os.fspath(folder), None if out is None else os.fspath(out), names(devices) or [])
        return pathlib.Path(json.loads(written)["report"])

#!/usr/bin/env python3
"""Writes docs/all-settings.md and docs/all-columns.md from schemas/."""

import json
import pathlib
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
PROJECT = pathlib.Path(__file__).parents[1]
TABLES = ["corrected", "corrections", "posteriors", "episodes", "alarms", "rejected", "message"]
TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "table", "array": "list"}
MADE = "`scripts/reference.py` makes this page from [`schemas/`](../schemas)."


def load(name: str) -> Schema:
    schema: Schema = json.loads((PROJECT / f"schemas/{name}.schema.json").read_text())
    return schema


def resolved(schema: Schema, root: Schema) -> Schema:
    return root["$defs"][schema["$ref"].split("/")[-1]] | schema if "$ref" in schema else schema


def forms(schema: Schema, root: Schema) -> list[str]:
    schema = resolved(schema, root)
    if others := schema.get("anyOf", schema.get("oneOf")):
        return list(dict.fromkeys(form for other in others for form in forms(other, root)))
    if "const" in schema or "enum" in schema:
        return [f"`{value}`" for value in schema.get("enum", [schema.get("const")]) if value is not None]
    kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    items = f" of: {', '.join(forms(schema['items'], root))}" if schema.get("items") else ""
    return [f"{TYPES.get(kind, kind)}{items}" for kind in kinds if kind != "null"]


def line(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def section(path: str, schema: Schema, root: Schema) -> Iterator[str]:
    keys, inner = [], []
    for key, own in schema.get("properties", {}).items():
        own, name = resolved(own, root), f"{path}.{key}".lstrip(".")
        if isinstance(each := own.get("additionalProperties"), dict) and "$ref" in each:
            inner.append((f"{name}.NAME", resolved(each, root)))
        elif not path and own.get("type") == "object":
            inner.append((name, own))
        else:
            default = "" if own.get("default") in (None, [], {}) else f"`{json.dumps(own['default'])}`"
            keys.append(line(f"`{key}`", ", ".join(forms(own, root)), default, own.get("description", "")))
    yield f"## `[{path}]`" if path else "## Top level"
    yield " ".join(schema["description"].split())
    if keys:
        yield "\n".join([line("Key", "Takes", "Default", "Meaning"), "|---|---|---|---|", *keys])
    for name, own in inner:
        yield from section(name, own, root)


def table(schema: Schema) -> Iterator[str]:
    rows = (
        line(f"`{name}`", ", ".join(forms(own, schema)), own["description"])
        for name, own in schema["properties"].items()
    )
    yield from (
        f"## {schema['title']}",
        schema["description"],
        "\n".join([line("Column", "Holds", "Meaning"), "|---|---|---|", *rows]),
    )


def pages() -> dict[pathlib.Path, str]:
    pipeline = load("pipeline")
    settings = [
        "# All settings",
        f"[Settings](settings.md) says how they are given. {MADE}",
        *section("", pipeline, pipeline),
    ]
    columns = ["# All columns", f"[Output](output.md) explains the tables. Times are text only in JSON. {MADE}"]
    columns += [part for name in TABLES for part in table(load(name))]
    return {
        PROJECT / f"docs/all-{name}.md": "\n\n".join(parts) + "\n"
        for name, parts in (("settings", settings), ("columns", columns))
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)

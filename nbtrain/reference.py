"""The settings page, made from `Job`: `python -m nbtrain.reference > docs/settings.md`."""

from __future__ import annotations

import json
import re
from typing import Any

from nbtrain.core.job import Job

_INTRODUCTION = """\
# Settings

Each is an argument of `nbtrain.Job` and a key of a job file. This page is made from `Job` by
`python -m nbtrain.reference`. The practice model has [defaults of its own](practice-model.md).

| Setting | Default | Values | Meaning |
|---|---|---|---|"""
_BOUNDS = {"minimum": "from", "ge": "from", "exclusiveMinimum": "over", "gt": "over", "maximum": "to", "le": "to"}
_BOUNDS |= {"exclusiveMaximum": "under", "lt": "under", "multipleOf": "in steps of", "multiple_of": "in steps of"}
_TYPES = {"string": "text", "boolean": "true, false", "object": "table", "null": ""}


def settings_page() -> str:
    schema, rows = Job.model_json_schema()["properties"], [_INTRODUCTION]
    for name, field in Job.model_fields.items():
        is_plain = not field.default_factory and isinstance(field.default, str | int | float)
        default = f"`{json.dumps(field.default)}`" if is_plain else "required" if field.is_required() else ""
        meaning = re.sub(r"\s+", " ", field.description or "")
        rows.append(f"| `{name}` | {default} | {_values(schema[name])} | {meaning} |")
    return "\n".join(rows) + "\n"


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", ".join(filter(None, map(_values, schema["anyOf"])))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum", [schema.get("const")]))
    if schema["type"] == "array":
        return "list"
    bounds = [f"{word} {schema[key]:g}" for key, word in _BOUNDS.items() if key in schema and schema[key] < 2**32]
    return _TYPES.get(schema["type"], " ".join([schema["type"], *bounds]))


if __name__ == "__main__":
    print(settings_page(), end="")

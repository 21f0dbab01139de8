"""The settings page, made from `Job`: `python -m nbtrain.reference > docs/settings.md`."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import Any

from nbtrain.core.default_sources import DIFFUSERS_DREAMBOOTH, DIFFUSERS_PAIRS
from nbtrain.settings.defaults import Defaults, choose_defaults, facts_from_name
from nbtrain.settings.job import Job

_INTRODUCTION = """\
# Settings

Each is an argument of `nbtrain.Job` and a key of a job file. This page is made from `Job` by
`python -m nbtrain.reference`. The last section says [where the defaults come from](#where-the-defaults-come-from).

| Setting | Default | Values | Meaning |
|---|---|---|---|"""
_ABOUT_SOURCES = """
## Where the defaults come from

The first rows are for an SD1.5 LoRA. The others list only what differs from those. A model's own value holds in every
recipe. The practice model has [defaults of its own](practice-model.md).
`nbtrain.plan(job).job` has the values that your own job will train with.

A large data set gets more steps than the table says. The classic recipe goes through it 10 times, as in kohya's docs,
up to ai-toolkit's 3,000 steps. Every recipe goes through it at least once.

| Job | Defaults | Source |
|---|---|---|"""
# These defaults depend on nothing, so they stand in `Job` itself.
_SOURCES_OF_PLAIN_DEFAULTS = {
    DIFFUSERS_DREAMBOOTH: (
        "gradient_accumulation",
        "weight_decay",
        "max_grad_norm",
        "flip",
        "train_text_encoder",
        "noise_offset",
    ),
    "kohya's docs": ("buckets", "caption_tokens"),
    "diffusers' EMAModel": ("ema_decay",),
    DIFFUSERS_PAIRS: ("source_guidance",),
}
_USUAL_JOB = {"model": "sd15"}
_OTHER_JOBS: dict[str, dict[str, Any]] = {
    "With a class prompt": {"class_prompt": "a dog"},
    "The fast recipe, on five photos": {"recipe": "fast"},
    "A full fine-tune": {"method": "full"},
    "Pairs on SD1.5, which is a full fine-tune": {"method": "full", "sources": "auto"},
    "With Prodigy": {"optimizer": "prodigy"},
    **{
        f"`{preset}`": {"model": preset}
        for preset in ("sdxl", "noobai-vpred", "flux2-klein", "flux1", "z-image", "anima", "krea2")
    },
}
_BOUNDS = {"minimum": "from", "ge": "from", "exclusiveMinimum": "over", "gt": "over", "maximum": "to", "le": "to"}
_BOUNDS |= {"exclusiveMaximum": "under", "lt": "under", "multipleOf": "in steps of", "multiple_of": "in steps of"}
_TYPES = {"string": "text", "boolean": "true, false", "object": "table", "null": ""}


def settings_page() -> str:
    """Return the text of docs/settings.md."""
    schema, rows = Job.model_json_schema()["properties"], [_INTRODUCTION]
    for name, field in Job.model_fields.items():
        is_plain = not field.default_factory and isinstance(field.default, str | int | float)
        default = f"`{json.dumps(field.default)}`" if is_plain else "required" if field.is_required() else ""
        meaning = re.sub(r"\s+", " ", field.description or "")
        rows.append(f"| `{name}` | {default} | {_values(schema[name])} | {meaning} |")
    return "\n".join([*rows, _ABOUT_SOURCES, *_source_rows()]) + "\n"


def _source_rows() -> list[str]:
    rows = []
    for source, names in _SOURCES_OF_PLAIN_DEFAULTS.items():
        rows.append(_source_row("Every job", {name: Job.model_fields[name].default for name in names}, source))
    usual = _defaults_of(_USUAL_JOB)
    rows += _rows_by_source("An SD1.5 LoRA", usual)
    for title, settings in _OTHER_JOBS.items():
        own = _defaults_of(_USUAL_JOB | settings)
        del own["alpha"]  # it is always the rank
        rows += _rows_by_source(title, {name: one for name, one in own.items() if one.value != usual[name].value})
    return rows


def _defaults_of(settings: dict[str, Any]) -> Defaults:
    return choose_defaults(settings, facts_from_name(settings["model"]))


def _rows_by_source(title: str, defaults: Defaults) -> list[str]:
    by_source: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, default in defaults.items():
        by_source[default.reason][name] = default.value
    return [_source_row(title, values, source) for source, values in by_source.items()]


def _source_row(title: str, values: dict[str, Any], source: str) -> str:
    listed = ", ".join(f"`{name} = {json.dumps(value)}`" for name, value in values.items())
    return f"| {title} | {listed} | {source} |"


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

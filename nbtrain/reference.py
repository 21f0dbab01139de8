"""Generate the manual's two reference pages from the code.

    python -m nbtrain.reference settings > docs/settings.md
    python -m nbtrain.reference api > docs/api.md

The API page is made by parsing the source files. That shows signatures as they are written, on any version of Python,
and it does not import the widgets.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from nbtrain.core.default_sources import DIFFUSERS_DREAMBOOTH, DIFFUSERS_PAIRS
from nbtrain.settings.defaults import Defaults, choose_defaults, facts_from_name
from nbtrain.settings.job import Job

Definition = ast.FunctionDef | ast.ClassDef

_SETTINGS_INTRODUCTION = """\
# Settings

Each setting is an argument of `nbtrain.Job` and a key of a [job file](command-line.md#job-files). A first job needs
only `model`, `images`, `prompt` and `output`. Where the Default column is empty, the setting is off, or its default
depends on the job and the last column gives it. The last section says
[where the defaults come from](#where-the-defaults-come-from).

This page is generated from `Job` by `python -m nbtrain.reference settings`.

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
_API_INTRODUCTION = """\
# Python API

This page lists what `nbtrain` and `nbtrain_widgets` export. `nbtrain.__version__` is the installed version.
`JobOrFile` is a `Job` or the path of a job file, and a `Listener` is any function that takes an [event](#events).
The arguments of `Job` are on the [settings page](settings.md).

This page is generated from the docstrings by `python -m nbtrain.reference api`."""
_LONGEST_SIGNATURE_LINE = 100

# A name in the manual is promised to later releases. These classes also have members that only nbtrain itself uses.
_PUBLIC_MEMBERS = {
    "CheckpointPanel": set(),
    "CivitaiPanel": set(),
    "Job": {"load", "from_recipe", "save", "given", "replace", "without", "instruction"},
    "JobForm": {"job", "ready_job", "queued_jobs", "update", "load"},
    "Plan": {"minutes", "fits", "settings", "reasons", "nearest", "nearest_job", "advice", "summary", "to_json"},
    "PushPanel": set(),
    "SamplePanel": set(),
    "UserError": set(),
}

# These defaults depend on nothing, so `Job` itself holds them, without a source.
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
_PRESETS = (
    "sdxl",
    "noobai-vpred",
    "qwen-image-2.1",
    "flux3-klein",
    "flux2-klein",
    "flux1",
    "z-image",
    "anima",
    "krea2",
)
_USUAL_JOB = {"model": "sd15"}
_OTHER_JOBS: dict[str, dict[str, Any]] = {
    "With a class prompt": {"class_prompt": "a dog"},
    "The fast recipe, on five photos": {"recipe": "fast"},
    "A full fine-tune": {"method": "full"},
    "Pairs on SD1.5, which is a full fine-tune": {"method": "full", "sources": "auto"},
    "With Prodigy": {"optimizer": "prodigy"},
    **{f"`{preset}`": {"model": preset} for preset in _PRESETS},
}
# The keys with which pydantic's JSON schema limits a number, and the words for each.
_BOUNDS = {
    "minimum": "from",
    "ge": "from",
    "exclusiveMinimum": "over",
    "gt": "over",
    "maximum": "to",
    "le": "to",
    "exclusiveMaximum": "under",
    "lt": "under",
    "multipleOf": "in steps of",
    "multiple_of": "in steps of",
}
_LARGEST_BOUND_SHOWN = 2**32  # a larger one only guards against overflow
_TYPES = {"string": "text", "boolean": "true, false", "array": "list", "object": "table", "null": ""}


def settings_page() -> str:
    """Return the text of docs/settings.md."""
    schemas = Job.model_json_schema()["properties"]
    rows = [_SETTINGS_INTRODUCTION]
    for name, field in Job.model_fields.items():
        if field.is_required():
            default = "required"
        elif not field.default_factory and isinstance(field.default, str | int | float):
            default = f"`{json.dumps(field.default)}`"
        else:
            default = ""
        meaning = " ".join((field.description or "").split())
        rows.append(f"| `{name}` | {default} | {_allowed_values(schemas[name])} | {meaning} |")
    return "\n".join([*rows, _ABOUT_SOURCES, *_source_rows()]) + "\n"


def _allowed_values(schema: dict[str, Any]) -> str:
    """Describe the values that a JSON schema allows, as in "`auto`, integer from 1"."""
    if "anyOf" in schema:
        alternatives = [_allowed_values(alternative) for alternative in schema["anyOf"]]
        return ", ".join(text for text in alternatives if text)
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if "const" in schema:
        return f"`{schema['const']}`"
    if schema["type"] in _TYPES:
        return _TYPES[schema["type"]]
    words = [schema["type"]]
    for key, word in _BOUNDS.items():
        if key in schema and schema[key] < _LARGEST_BOUND_SHOWN:
            words.append(f"{word} {schema[key]:g}")
    return " ".join(words)


def _source_rows() -> list[str]:
    """Return the rows of the table that says where each default comes from."""
    rows = []
    for source, names in _SOURCES_OF_PLAIN_DEFAULTS.items():
        values = {name: Job.model_fields[name].default for name in names}
        rows.append(_source_row("Every job", values, source))
    usual = _defaults_of(_USUAL_JOB)
    rows += _rows_by_source("An SD1.5 LoRA", usual)
    for title, settings in _OTHER_JOBS.items():
        defaults = _defaults_of(_USUAL_JOB | settings)
        del defaults["alpha"]  # it is always the rank
        unusual = {name: default for name, default in defaults.items() if default.value != usual[name].value}
        rows += _rows_by_source(title, unusual)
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


def api_page() -> str:
    """Return the text of docs/api.md."""
    exported = _exported_definitions("nbtrain")
    events = [node for node in _parse("nbtrain.events").body if isinstance(node, ast.ClassDef)]
    sections: list[tuple[str, str, list[Any]]] = [
        ("Functions", "nbtrain", [node for node in exported if isinstance(node, ast.FunctionDef)]),
        ("Classes", "nbtrain", [node for node in exported if isinstance(node, ast.ClassDef)]),
        ("Widgets", "nbtrain_widgets", _exported_definitions("nbtrain_widgets")),
        ("Events", "nbtrain.events", events),
    ]
    paragraphs = [_API_INTRODUCTION]
    for title, module, definitions in sections:
        paragraphs.append(f"## {title}")
        for definition in definitions:
            paragraphs.append(f"### `{module}.{definition.name}`")
            if isinstance(definition, ast.ClassDef):
                paragraphs += _describe_class(definition)
            else:
                paragraphs += [_signature(definition.name, definition), _docstring(definition)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def _parse(module: str) -> ast.Module:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin, f"{module} has no source file"
    return ast.parse(Path(spec.origin).read_text(encoding="utf-8"))


def _exported_definitions(package: str) -> list[Definition]:
    """Return the functions and classes that a package's `__init__.py` imports from its own modules, by name."""
    definitions = []
    for statement in _parse(package).body:
        if not isinstance(statement, ast.ImportFrom) or not statement.module:
            continue
        if not statement.module.startswith(f"{package}."):
            continue
        names = {alias.name for alias in statement.names}
        for node in _parse(statement.module).body:
            if isinstance(node, Definition) and node.name in names:
                definitions.append(node)
    return sorted(definitions, key=lambda node: node.name)


def _describe_class(definition: ast.ClassDef) -> list[str]:
    """Return the paragraphs about a class: its constructor, docstring, fields, methods and properties."""
    methods = [node for node in definition.body if isinstance(node, ast.FunctionDef)]
    paragraphs = [_signature(definition.name, method) for method in methods if method.name == "__init__"]
    paragraphs.append(_docstring(definition))
    if definition.name != Job.__name__:  # its fields have a page of their own
        paragraphs.append(_field_list(definition))
    for method in methods:
        if not _is_public(definition.name, method.name):
            continue
        name = f"{definition.name}.{method.name}"
        paragraphs.append(f"#### `{name}`")
        is_property = any(ast.unparse(decorator).endswith("property") for decorator in method.decorator_list)
        if is_property and method.returns:
            paragraphs.append(f"```python\n{name}: {ast.unparse(method.returns)}\n```")
        else:
            paragraphs.append(_signature(name, method))
        paragraphs.append(_docstring(method))
    return paragraphs


def _is_public(class_name: str, member: str) -> bool:
    if class_name in _PUBLIC_MEMBERS:
        return member in _PUBLIC_MEMBERS[class_name]
    return not member.startswith("_")


def _field_list(definition: ast.ClassDef) -> str:
    """List a class's annotated public fields, each with the docstring that follows it."""
    items = []
    for node, following in zip(definition.body, [*definition.body[1:], None], strict=True):
        if not isinstance(node, ast.AnnAssign) or ast.unparse(node.target).startswith("_"):
            continue
        item = f"- `{ast.unparse(node.target)}: {ast.unparse(node.annotation)}`"
        if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
            item += " " + " ".join(str(following.value.value).split())
        items.append(item)
    return "\n".join(items)


def _signature(name: str, function: ast.FunctionDef) -> str:
    """Return a code block that shows how to call `function` under `name`."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    without_default = [None] * (len(positional) - len(arguments.defaults))
    parameters = []
    for argument, default in zip(positional, [*without_default, *arguments.defaults], strict=True):
        if argument.arg not in ("self", "cls"):
            parameters.append(_parameter(argument, default))
    if arguments.vararg:
        parameters.append(f"*{_parameter(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(_parameter(argument, default))
    if arguments.kwarg:
        parameters.append(f"**{_parameter(arguments.kwarg)}")

    returns = ""
    if function.returns and function.name != "__init__":
        returns = f" -> {ast.unparse(function.returns)}"
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > _LONGEST_SIGNATURE_LINE:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        text = f"{name}(\n{lines}){returns}"
    return f"```python\n{text}\n```"


def _parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    if default is None:
        return ast.unparse(argument)
    return f"{ast.unparse(argument)} = {ast.unparse(default)}"


def _docstring(definition: Definition) -> str:
    return ast.get_docstring(definition) or ""


def main() -> None:
    """Print the page that the command line names."""
    pages = {"settings": settings_page, "api": api_page}
    parser = argparse.ArgumentParser(description="Print a reference page of the manual.")
    parser.add_argument("page", nargs="?", choices=pages, default="settings", help="the page (default: %(default)s)")
    print(pages[parser.parse_args().page](), end="")


if __name__ == "__main__":
    main()

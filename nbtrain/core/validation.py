"""Turn pydantic's findings into one message that says what to change."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nbtrain.core.errors import listing

# What other trainers call our settings.
_OTHER_NAMES = {
    "pretrained_model_name_or_path": "model",
    "instance_data_dir": "images",
    "train_data_dir": "images",
    "dataset_name": "images",
    "photos": "images",
    "instance_prompt": "prompt",
    "output_dir": "output",
    "class_data_dir": "class_images",
    "max_train_steps": "steps",
    "max_train_epochs": "epochs",
    "num_train_epochs": "epochs",
    "shuffle_caption": "shuffle_tags",
    "caption_tag_dropout_rate": "tag_dropout",
    "negative_prompt": "preview_negative_prompt",
    "train_batch_size": "batch_size",
    "lr": "learning_rate",
    "network_dim": "rank",
    "network_alpha": "alpha",
    "mixed_precision": "precision",
    "use_ema": "ema",
}
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def explain(error: ValidationError, job: type[BaseModel], concept: type[BaseModel]) -> str:
    # A field with several allowed types has one finding for each of them.
    by_field: dict[tuple[int | str, ...], list[ErrorDetails]] = {}
    for finding in error.errors():
        place = finding["loc"]
        if finding["type"] != "default_factory_not_called":
            by_field.setdefault(place[:3] if place[:1] == ("concepts",) else place[:1], []).append(finding)
    lines = [_line(place, findings, concept if len(place) == 3 else job) for place, findings in by_field.items()]
    return lines[0] if len(lines) == 1 else listing(f"The job has {len(lines)} problems:", lines)


def _line(place: tuple[int | str, ...], findings: list[ErrorDetails], owner: type[BaseModel]) -> str:
    demands = [finding["msg"].removeprefix("Value error, ").removeprefix("Input ") for finding in findings]
    if not place:
        return demands[0] + "."
    key, kind, value = str(place[-1]), findings[0]["type"], findings[0]["input"]
    label = f"concept {int(place[1]) + 1}, {key}" if len(place) == 3 else str(place[0])
    if kind == "extra_forbidden":
        # The value is left out on purpose: it may be a token.
        if "token" in key.lower():
            return f"{label}: a token does not belong in a job. Run `hf auth login`, or set HF_TOKEN."
        hint = did_you_mean(_OTHER_NAMES.get(key.lower(), key), owner.model_fields)
        return f"{label}: no such setting.{hint or ' The settings are listed in docs/settings.md.'}"
    if kind == "missing" or value is None:
        return f"{label}: missing. {owner.model_fields[key].description if key in owner.model_fields else ''}"
    demand = ", or ".join(dict.fromkeys(demand.split(", unable to")[0] for demand in demands))
    return f"{label}: {demand}, not {_SHORT.repr(value)}."

"""The types of settings, each of which takes its value as people type it."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from nbtrain.core.text import clean_location, tidy

# A number with its thousands marked, such as "1,000" or "20 000".
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([., ']\d{3})+")
# A width and a height, such as "512,512" or "512x512".
_TWO_SIDES = re.compile(r"\s*(\d{2,4})\s*[,.xX×* ]\s*(\d{2,4})\s*")

# These run before pydantic's own validation. Each passes on a value that it does not know, for pydantic to judge.


def _location(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return clean_location(value) or None
    return value


def _locations(value: Any) -> Any:
    """Accept one place, or several in a list or between bars. A list of one is that place."""
    if isinstance(value, str) and "|" in value:
        value = value.split("|")
    if not isinstance(value, list | tuple):
        return _location(value)
    places = [place for place in map(_location, value) if place is not None]
    if len(places) > 1:
        return places
    return places[0] if places else None


def as_list(places: Any) -> list[Any]:
    """Return the value of a setting that takes one place or several as a list."""
    if isinstance(places, list | tuple):
        return list(places)
    return [places] if places else []


def _text(value: Any) -> Any:
    if isinstance(value, str):
        return tidy(value) or None
    return value


def as_trigger(value: Any) -> Any:
    """Return "off" for a word that says no, and None for one that leaves the choice to the prompt."""
    word = str(value).strip().lower()
    if value is None or word in ("true", "auto"):
        return None
    if word in ("off", "false", "no", "none", "null"):
        return "off"
    return _text(value)


def _choice(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip().lower()
    return value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return _choice(value)


def _whole_number(value: Any) -> Any:
    """Accept 1.000 and 1,000, which in a count can only mean a thousand."""
    value = _not_a_switch(value)
    if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value):
        return "".join(filter(str.isdecimal, value))
    return value


def _side(value: Any) -> Any:
    """Accept kohya's 512,512 and 512x512."""
    pair = isinstance(value, str) and _TWO_SIDES.fullmatch(value)
    if not pair:
        return _whole_number(value)
    if pair[1] != pair[2]:
        raise ValueError("should be one number, the side of a square; buckets then keep each photo's shape")
    return pair[1]


def _factor(value: Any) -> Any:
    """Accept 4x and x4."""
    value = _not_a_switch(value)
    if isinstance(value, str):
        return value.strip("x× ") or value
    return value


def _one_or_more(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value


def _digits_as_int(value: Any) -> Any:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    return value


Location = Annotated[str, BeforeValidator(_location)]
OptionalLocation = Annotated[str | None, BeforeValidator(_location)]
Locations = Annotated[str | tuple[str, ...] | None, BeforeValidator(_locations)]
OptionalText = Annotated[str | None, BeforeValidator(_text)]
Trigger = Annotated[str | None, BeforeValidator(as_trigger)]
Auto = Literal["auto"]
Choice = BeforeValidator(_choice)
Numeric = BeforeValidator(_not_a_switch)
Whole = BeforeValidator(_whole_number)
AsNumber = BeforeValidator(_digits_as_int)
Layer = Annotated[int, Field(ge=1, le=12), Whole]
Count = Annotated[int, Field(ge=1), Whole]
Natural = Annotated[int, Field(ge=0), Whole]
Positive = Annotated[float, Field(gt=0), Numeric]
Amount = Annotated[float, Field(ge=0), Numeric]
Share = Annotated[float, Field(ge=0, le=1)]
Chance = Annotated[float, Field(ge=0, lt=1), Numeric]
Scale = Annotated[float, Field(ge=1, le=16), BeforeValidator(_factor)]
Quality = Annotated[int, Field(ge=1, le=95), Whole]
Rate = Annotated[float, Field(gt=0, le=1), Numeric]
Side = Annotated[int, Field(ge=16, le=4096, multiple_of=8), BeforeValidator(_side)]
Rank = Annotated[int, Field(ge=1, le=1024), Whole]
SampleSteps = Annotated[int, Field(ge=1, le=999), Numeric]
OneOrMore = BeforeValidator(_one_or_more)
Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"]
Targets = Literal["attention", "attention_ff", "kohya", "all"]
Tracker = Literal["tensorboard", "wandb", "trackio", "mlflow", "comet_ml"]
Precision = Literal["fp16", "bf16", "fp32"]
MethodName = Literal["lora", "full", "embedding"]
AdapterName = Literal["lora", "lokr", "loha"]
Quantize = Literal["auto", "none", "stored", "nf4"]
Optimizer = Literal["adamw", "adamw8bit", "paged_adamw8bit", "prodigy", "muon", "adafactor"]

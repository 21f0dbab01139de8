"""`Translation`: another trainer's settings on their way into a job, with a note of what becomes of each."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import PRESETS
from nbtrain.core.secrets import holds_token, without_tokens
from nbtrain.core.text import clean_location, is_windows_path, looks_like_hub_id
from nbtrain.recipes.names import Names
from nbtrain.recipes.variables import Unknown
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.other_names import OTHER_NAMES, SECRET, Fate

DEFAULT = "the source's default"
_NOTHING: tuple[object, ...] = (None, False, "", [], "none", "no", "false")
# Options whose names end as a secret's does, but are about a token of a prompt.
_WORD_OPTIONS = ("placeholder_token", "initializer_token", "num_vectors_per_token")
# A key in a link's query, such as "token=abc&".
_TOKEN_IN_QUERY = re.compile(r"(?i)(?<=[?&])(access_token|token|api_?key)=[^&]*&?")


class Translation:
    """The state of one import: the other trainer's `options`, the job's `settings`, and notes for the report.

    A translator reads options with `take`, `text`, `number` and `is_on`, each of which consumes them. It then calls
    `put` or `drop`. `sort_the_rest` handles what is left, and `job` builds the result.
    """

    def __init__(self, options: dict[str, Any], folders: list[Path]) -> None:
        """Relative paths start at the first of `folders` that has them, and else at the first."""
        self.options: dict[str, Any] = {}
        """The source's options that have not been consumed yet."""
        self.folders = folders
        self.names: Names = OTHER_NAMES
        """The trainer's table, which `sort_the_rest` goes by."""
        self.said: set[str] = set()
        """The names of all options that the source gave."""
        self.unmentioned: dict[str, None] = {}
        """An ordered set of the options that have a value, and no place in the report so far."""
        self.settings: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        """Where each setting came from, in words."""
        self.planned: list[str] = []
        """The options that the planner decides instead."""
        self.dropped: dict[str, str] = {}
        """The reason for each option that was left out."""
        self.to_check: list[str] = []
        """What the user should look at before training. A line about a setting starts with "setting: "."""
        self.stand_ins: set[str] = set()
        """Settings whose value the source did not give, or gave for another machine."""
        self.add(options)

    def add(self, options: dict[str, Any]) -> None:
        """Add options, which overrule earlier ones. Those that hold a token or an unknown value are dropped."""
        for name, value in options.items():
            if isinstance(value, str) and "://" in value and holds_token(value):  # keep the link itself
                self.drop(f"the token in {name}", "a token never goes into a job; set it as a secret")
                value = _TOKEN_IN_QUERY.sub("", value).rstrip("?&")
            is_secret = SECRET.search(name.rpartition(".")[2]) and name not in _WORD_OPTIONS
            if is_secret or holds_token([name, value]):
                if not is_nothing(value):
                    self.drop(name, "a token never goes into a job; run `hf auth login`, or set it as a secret")
            elif isinstance(value, Unknown):
                self.drop(name, f"it depends on {value}, which the text does not give")
                if name in OTHER_NAMES and OTHER_NAMES[name].fate in (Fate.RENAMED, Fate.TRANSLATED):
                    self.to_check.append(f"{OTHER_NAMES[name].setting}: {name} depends on {value}. Set it yourself.")
            else:
                self.options[name] = value
                self.said.add(name)
                if not is_nothing(value):
                    self.unmentioned[name] = None

    def add_data_sets(self, data_sets: list[dict[str, Any]], own: Collection[str]) -> list[Translation]:
        """Add the options of a recipe's data sets, and return a reader for each data set.

        The options in `own` may differ between data sets, and are left to those readers. The others hold for the whole
        job, so the first data set's count.
        """
        if not data_sets:
            return []
        first = data_sets[0]
        for data_set in data_sets:
            self.add({name: value for name, value in data_set.items() if name in own})
            for name in sorted(data_set.keys() | first.keys()):
                if name not in own and data_set.get(name) != first.get(name):
                    self.drop(f"{name} of the other data sets", "all photos are trained as the first data set's are")
        self.add(first)
        self.take(*own)
        return [Translation(data_set, self.folders) for data_set in data_sets]

    def tables(self, name: str) -> list[dict[str, Any]]:
        """Consume an option that lists tables, such as data sets, and return those."""
        return as_tables(self.take(name), name)

    def take(self, *names: str) -> Any:
        """Consume all of these options, and return the first value among them that is not empty, or None."""
        values = [self.options.pop(name, None) for name in names]
        return next((value for value in values if value not in (None, "", [], "None")), None)

    def text(self, *names: str) -> str:
        """Consume these options, and return the first value as text, or "". A list is joined with spaces."""
        value = self.take(*names)
        if isinstance(value, list):
            return " ".join(map(str, value))
        if value is None or isinstance(value, bool):
            return ""
        return str(value)

    def is_on(self, *names: str) -> bool:
        """Consume all of these options, and return whether any of them is switched on."""
        values = [self.take(name) for name in names]
        return any(not is_nothing(value) for value in values)

    def switch(self, name: str, default: bool) -> bool:
        """Consume an option, and return whether it is on. One that is left out has the trainer's `default`."""
        value = self.take(name)
        if value is None:
            return default
        return not is_nothing(value)

    def number(self, name: str, default: float) -> float:
        """Consume an option, and return it as a number: an int if it is whole. Of a list, the first item counts."""
        value = self.take(name)
        if isinstance(value, list):
            value = value[0]
        number = math.nan
        if value is None:
            number = default
        elif value is not True:  # True is a flag that was given without its number
            with suppress(ValueError, TypeError, OverflowError):
                number = float(value)
        if math.isnan(number) or abs(number) >= 2**63:
            raise not_a_number(name, value)
        if str(value).isdecimal():
            with suppress(ValueError):  # more digits than int() reads
                return int(value)  # a float would round a large seed
        if number == int(number):
            return int(number)
        return number

    def put(self, setting: str, value: Any, *names: str, how: str = "") -> None:
        """Set one of the job's settings. For the report, `names` are the options behind it, and `how` adds a remark."""
        self.settings[setting] = value
        for name in names:
            self.unmentioned.pop(name, None)
        origins = [name for name in names if name and name in self.said]
        if how:
            origins.append(how)
        self.origins[setting] = ", ".join(origins) or DEFAULT

    def put_number(self, setting: str, name: str, default: float) -> None:
        """Set `setting` to the number in the option `name`, or to the source's `default`."""
        self.put(setting, self.number(name, default), name)

    def put_place(self, setting: str, *names: str) -> None:
        """Set `setting` to the path, Hub id or link in the first of these options that has one."""
        if typed := self.text(*names):
            self.put(setting, self.place(typed, setting), *names)

    def drop(self, name: str, why: str) -> None:
        """Report that the option `name` is left out, and why."""
        self.dropped[without_tokens(name)[:80]] = why

    def stand_in(self, setting: str, value: str, why: str) -> None:
        """Set `setting` to a placeholder, and tell the user `why` it needs a real value."""
        self.put(setting, value, how="a stand-in")
        self.stand_ins.add(setting)
        if not any(line.startswith(f"{setting}: ") for line in self.to_check):
            self.to_check.append(f"{setting}: {why}")

    def place(self, typed: str, setting: str) -> str:
        """Return `typed` as an absolute path, a preset, a Hub id or a link. A missing path is added to `to_check`."""
        kind = POLICIES[setting].path
        assert kind
        text = clean_location(typed)
        if found := self.find(text):
            return str(found)
        if "://" in text or (kind.takes_preset and text.lower() in PRESETS):
            return text
        if kind.takes_hub_id and not kind.holds_pictures and looks_like_hub_id(text, self.folders[0]):
            return text
        if os.name != "nt" and is_windows_path(text):
            text = Path(text).name
        path = os.path.abspath(self.folders[0] / text)
        if not kind.is_created:
            self.stand_ins.add(setting)
            self.to_check.append(f"{setting}: {typed} is not on this machine. Put it at {path}, or change the setting.")
        return path

    def find(self, typed: str, also_by_name: bool = False) -> Path | None:
        """Return where `typed` exists, looking from each of `folders`, or None. `also_by_name` tries its last part."""
        text = clean_location(typed)
        names = [text]
        if also_by_name:
            names.append(Path(text).name)
        for name in names:
            for folder in self.folders:
                if name and os.path.exists(folder / name):
                    return Path(os.path.abspath(folder / name))
        return None

    def job(self) -> Job:
        """Build a job from the settings so far. Raises `UserError` if they are not valid."""
        try:
            return Job(**self.settings).anchored(self.folders[0])
        except UserError as error:
            raise UserError(
                f"The recipe does not make a job that nbtrain can train. {error}", code="recipe_makes_no_job"
            ) from None

    def sort_the_rest(self) -> None:
        """Handle all remaining options as `names` says. One that is switched off is not reported."""
        for name in list(self.options):
            meaning = self.names.get(name) or self.names.get(f"*.{name.rpartition('.')[2]}")
            value = self.options[name]
            if is_nothing(value) or (meaning and _as_number(value) in meaning.idle):
                del self.options[name]
            elif meaning and meaning.fate is Fate.RENAMED:
                if Job.model_fields[meaning.setting].annotation is bool:
                    value = True
                elif isinstance(_as_number(value), float) and not meaning.setting.endswith("_column"):
                    value = self.number(name, 0)
                self.put(meaning.setting, value, name)
            elif meaning and meaning.fate is Fate.PLANNED:
                self.planned.append(name)
            elif meaning:
                self.drop(name, meaning.why or "it has no effect with the recipe's other settings")
            else:
                self.drop(name, "nbtrain has no such setting")
        self.options.clear()


def not_a_number(name: str, value: Any) -> UserError:
    """Return the error for an option that has to be a number."""
    message = f"{name} is {str(value)[:60]!r} in the recipe, and has to be a number. Fix it there."
    return UserError(message, code="not_a_number")


def as_tables(value: Any, name: str) -> list[dict[str, Any]]:
    """Return the `value` of the option `name` as a list of tables. Raises `UserError` if it has another shape."""
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(
            f"{name} has to be a list of tables, as in that trainer's examples. Fix it in the recipe.",
            code="invalid_recipe_layout",
        )
    return value


def is_nothing(value: Any) -> bool:
    """Return whether an option's value is empty, zero or false, in any spelling."""
    return _as_number(value) in _NOTHING


def _as_number(value: Any) -> Any:
    """Return a string as a float if it is one, and otherwise in lower case. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return value.strip().lower()

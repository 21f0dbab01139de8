"""`Translation`: another trainer's settings on their way into a job, with a note of what becomes of each."""

from __future__ import annotations

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import PRESETS
from nbtrain.core.secrets import holds_token, without_tokens
from nbtrain.core.text import clean_location, is_windows_path, looks_like_hub_id
from nbtrain.recipes.variables import Unknown
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.other_names import OTHER_NAMES, SECRET, Fate

DEFAULT = "the source's default"
_NOTHING: tuple[object, ...] = (None, False, "", [], "none", "no", "false")


class Translation:
    def __init__(self, options: dict[str, Any], folders: list[Path]) -> None:
        """Relative paths start at the first of `folders` that has them, and else at the first."""
        self.options: dict[str, Any] = {}
        """What has not been dealt with yet."""
        self.folders, self.said = folders, set[str]()
        self.unmentioned: dict[str, None] = {}
        """The source's settings that have a value, and no place in the report so far."""
        self.settings: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.planned: list[str] = []
        self.dropped: dict[str, str] = {}
        self.to_check: list[str] = []
        self.stand_ins: set[str] = set()
        """Settings whose value the source did not give, or gave for another machine."""
        self.add(options)

    def add(self, options: dict[str, Any]) -> None:
        """They overrule those before."""
        for name, value in options.items():
            if isinstance(value, str) and "://" in value and holds_token(value):  # a link is of use without it
                bare = re.sub(r"(?i)(?<=[?&])(access_token|token|api_?key)=[^&]*&?", "", value).rstrip("?&")
                self.drop(f"the token in {name}", "a token never goes into a job; set it as a secret")
                value = bare
            if SECRET.search(name) or holds_token([name, value]):
                if not is_nothing(value):
                    self.drop(name, "a token never goes into a job; run `hf auth login`, or set it as a secret")
            elif isinstance(value, Unknown):
                self.drop(name, f"it depends on {value}, which the text does not give")
                if name in OTHER_NAMES and OTHER_NAMES[name].fate in (Fate.RENAMED, Fate.TRANSLATED):
                    self.to_check.append(f"{OTHER_NAMES[name].setting}: {name} depends on {value}. Set it yourself.")
            else:
                self.options[name] = value
                self.said.add(name)
                self.unmentioned |= {} if is_nothing(value) else {name: None}

    def take(self, *names: str) -> Any:
        """The first of these that has a value. All of them count as dealt with."""
        values = [self.options.pop(name, None) for name in names]
        return next((value for value in values if value not in (None, "", [], "None")), None)

    def text(self, *names: str) -> str:
        value = self.take(*names)
        return (
            " ".join(map(str, value))
            if isinstance(value, list)
            else ""
            if value is None or isinstance(value, bool)
            else str(value)
        )

    def is_on(self, *names: str) -> bool:
        return any([not is_nothing(self.take(name)) for name in names])  # noqa: C419

    def number(self, name: str, default: float) -> float:
        """Of several, the first."""
        value = self.take(name)
        value = value[0] if isinstance(value, list) else value
        with suppress(ValueError, TypeError, OverflowError):
            number = default if value is None else math.nan if value is True else float(value)
            if abs(number) < 2**63:
                return int(value) if str(value).isdecimal() else int(number) if number == int(number) else number
        raise UserError(f"{name} is {str(value)[:60]!r} in the recipe, and has to be a number. Mend it there.")

    def put(self, setting: str, value: Any, *names: str, how: str = "") -> None:
        """`names` are the source's settings that it follows from."""
        self.settings[setting] = value
        self.unmentioned = {name: None for name in self.unmentioned if name not in names}
        self.origins[setting] = (
            ", ".join(filter(None, [*(name for name in names if name in self.said), how])) or DEFAULT
        )

    def put_number(self, setting: str, name: str, default: float) -> None:
        self.put(setting, self.number(name, default), name)

    def put_place(self, setting: str, *names: str) -> None:
        if typed := self.text(*names):
            self.put(setting, self.place(typed, setting), *names)

    def drop(self, name: str, why: str) -> None:
        self.dropped[without_tokens(name)[:80]] = why

    def stand_in(self, setting: str, value: str, why: str) -> None:
        self.put(setting, value, how="a stand-in")
        self.stand_ins.add(setting)
        if not any(line.startswith(f"{setting}: ") for line in self.to_check):
            self.to_check.append(f"{setting}: {why}")

    def place(self, typed: str, setting: str) -> str:
        """An absolute path, or a Hub id or link. One that is not on this machine is pointed out."""
        kind, text = POLICIES[setting].path, clean_location(typed)
        assert kind
        if found := self.find(text):
            return str(found)
        if "://" in text or (kind.takes_preset and text.lower() in PRESETS):
            return text
        if kind.takes_hub_id and not kind.holds_pictures and looks_like_hub_id(text, self.folders[0]):
            return text
        is_foreign = os.name != "nt" and is_windows_path(text)
        path = os.path.abspath(self.folders[0] / (Path(text).name if is_foreign else text))
        if not kind.is_created:
            self.stand_ins.add(setting)
            self.to_check.append(f"{setting}: {typed} is not on this machine. Put it at {path}, or change the setting.")
        return path

    def find(self, typed: str, also_by_name: bool = False) -> Path | None:
        text = clean_location(typed)
        names = [text, Path(text).name] if also_by_name else [text]
        places = (folder / name for name in names if name for folder in self.folders)
        return next((Path(os.path.abspath(place)) for place in places if os.path.exists(place)), None)

    def job(self) -> Job:
        try:
            return Job(**self.settings).anchored(self.folders[0])
        except UserError as error:
            raise UserError(f"The recipe does not make a job that nbtrain can train. {error}") from None

    def sort_the_rest(self) -> None:
        """By the table. A setting that is switched off needs no word."""
        for name in list(self.options):
            meaning, value = OTHER_NAMES.get(name), self.options[name]
            if is_nothing(value) or (meaning and _as_number(value) in meaning.idle):
                del self.options[name]
            elif meaning and meaning.fate is Fate.RENAMED:
                is_a_switch = Job.model_fields[meaning.setting].annotation is bool
                is_a_number = isinstance(_as_number(value), float) and not meaning.setting.endswith("_column")
                self.put(meaning.setting, True if is_a_switch else self.number(name, 0) if is_a_number else value, name)
            elif meaning and meaning.fate is Fate.PLANNED:
                self.planned.append(name)
            elif meaning:
                self.drop(name, meaning.why or "it has no effect with the recipe's other settings")
            else:
                self.drop(name, "nbtrain has no such setting")
        self.options.clear()


def is_nothing(value: Any) -> bool:
    return _as_number(value) in _NOTHING


def _as_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return value.strip().lower()

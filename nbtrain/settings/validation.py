"""Turn pydantic's validation errors into one message that says what to change."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nbtrain.core.errors import UserError, listing
from nbtrain.core.findings import Findings
from nbtrain.settings.other_names import OTHER_NAMES, SECRET, Fate

_IMPORT = (
    "These look like another trainer's settings. `nbtrain import`, or Job.from_recipe, turns its whole command or"
    " config into a job, with that trainer's method and defaults."
)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a space and a question that suggests the choice closest to `word`, or "" if none is close."""
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    if not close:
        return ""
    return f' Did you mean "{close[0]}"?'


def explain(error: ValidationError, job: type[BaseModel], concept: type[BaseModel]) -> str:
    """Return one message for all that pydantic has refused."""
    return str(as_user_error(error, job, concept))


def as_user_error(error: ValidationError, job: type[BaseModel], concept: type[BaseModel]) -> UserError:
    """Return an error with one finding for each setting that pydantic has refused."""
    # A field with several allowed types has one refusal for each of them.
    by_field: dict[tuple[int | str, ...], list[ErrorDetails]] = {}
    for refusal in error.errors():
        if refusal["type"] == "default_factory_not_called":
            continue  # only a consequence of another error
        location = refusal["loc"]
        place = location[:1]
        if place == ("concepts",):
            place = location[:3]  # such as ("concepts", 0, "prompt")
        by_field.setdefault(place, []).append(refusal)
    findings = Findings()
    for place, refusals in by_field.items():
        owner = concept if len(place) == 3 else job
        setting = str(place[0]) if place else ""
        findings.error("invalid_setting", "", _line(place, refusals, owner), setting)
    if len(findings) == 1:
        return UserError(findings[0].message, findings)
    message = listing(f"The job has {len(findings)} problems:", [finding.message for finding in findings])
    foreign = [one for one in findings if one.setting in OTHER_NAMES and one.setting not in job.model_fields]
    if len(foreign) > 1:
        message += f"\n{_IMPORT}"
    return UserError(message, findings)


def _line(place: tuple[int | str, ...], refusals: list[ErrorDetails], owner: type[BaseModel]) -> str:
    """Return one line for everything that pydantic refused about the field at `place`."""
    demands = [refusal["msg"].removeprefix("Value error, ").removeprefix("Input ") for refusal in refusals]
    if not place:
        return demands[0] + "."
    key = str(place[-1])
    kind = refusals[0]["type"]
    value = refusals[0]["input"]
    label = str(place[0])
    if len(place) == 3:
        label = f"concept {int(place[1]) + 1}, {key}"
    if kind == "extra_forbidden":
        # The value is left out on purpose: it may be a token.
        if SECRET.search(key):
            return f"{label}: a token does not belong in a job. Run `hf auth login`, or set HF_TOKEN."
        return f"{label}: no such setting. {_hint(key, owner)}"
    if kind == "missing" or value is None:
        field = owner.model_fields.get(key)
        help_text = field.description if field else ""
        return f"{label}: missing. {help_text}"
    distinct = dict.fromkeys(demand.split(", unable to")[0] for demand in demands)
    return f"{label}: {', or '.join(distinct)}, not {_SHORT.repr(value)}."


def _hint(key: str, owner: type[BaseModel]) -> str:
    """Return advice for an unknown setting, which may be a typo or another trainer's name."""
    name = key.lower().lstrip("-").replace("-", "_")
    if name not in OTHER_NAMES:
        # Among so many names, a loose match would nearly always find a wrong one.
        close = difflib.get_close_matches(name, [*owner.model_fields, *OTHER_NAMES], n=1, cutoff=0.75)
        if close:
            name = close[0]
    if name in OTHER_NAMES and name not in owner.model_fields:
        meaning = OTHER_NAMES[name]
        if meaning.fate is Fate.DROPPED:
            return f"Leave it out: {meaning.why}."
        if meaning.fate is Fate.PLANNED:
            return f'The planner decides that. Leave it out, or pin "{meaning.setting}".'
        name = meaning.setting
    if name in owner.model_fields:
        return f'Did you mean "{name}"?'
    return "The settings are listed in docs/settings.md."

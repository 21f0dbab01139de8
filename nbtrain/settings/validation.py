"""Turn pydantic's findings into one message that says what to change."""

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
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def explain(error: ValidationError, job: type[BaseModel], concept: type[BaseModel]) -> str:
    """Return one message for all that pydantic has refused."""
    return str(as_user_error(error, job, concept))


def as_user_error(error: ValidationError, job: type[BaseModel], concept: type[BaseModel]) -> UserError:
    """Return an error with one finding for each setting that pydantic has refused."""
    # A field with several allowed types has one refusal for each of them.
    by_field: dict[tuple[int | str, ...], list[ErrorDetails]] = {}
    for refusal in error.errors():
        place = refusal["loc"]
        if refusal["type"] != "default_factory_not_called":
            by_field.setdefault(place[:3] if place[:1] == ("concepts",) else place[:1], []).append(refusal)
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


def _line(place: tuple[int | str, ...], findings: list[ErrorDetails], owner: type[BaseModel]) -> str:
    demands = [finding["msg"].removeprefix("Value error, ").removeprefix("Input ") for finding in findings]
    if not place:
        return demands[0] + "."
    key, kind, value = str(place[-1]), findings[0]["type"], findings[0]["input"]
    label = f"concept {int(place[1]) + 1}, {key}" if len(place) == 3 else str(place[0])
    if kind == "extra_forbidden":
        # The value is left out on purpose: it may be a token.
        if SECRET.search(key):
            return f"{label}: a token does not belong in a job. Run `hf auth login`, or set HF_TOKEN."
        return f"{label}: no such setting. {_hint(key, owner)}"
    if kind == "missing" or value is None:
        return f"{label}: missing. {owner.model_fields[key].description if key in owner.model_fields else ''}"
    demand = ", or ".join(dict.fromkeys(demand.split(", unable to")[0] for demand in demands))
    return f"{label}: {demand}, not {_SHORT.repr(value)}."


def _hint(key: str, owner: type[BaseModel]) -> str:
    typed = key.lower().lstrip("-").replace("-", "_")
    # Among so many names, a loose match would nearly always find a wrong one.
    close = difflib.get_close_matches(typed, [*owner.model_fields, *OTHER_NAMES], n=1, cutoff=0.75)
    name = typed if typed in OTHER_NAMES else next(iter(close), "")
    meaning = None if name in owner.model_fields else OTHER_NAMES.get(name)
    if meaning and meaning.fate is Fate.DROPPED:
        return f"Leave it out: {meaning.why}."
    if meaning and meaning.fate is Fate.PLANNED:
        return f'The planner decides that. Leave it out, or pin "{meaning.setting}".'
    setting = meaning.setting if meaning else name
    return (
        f'Did you mean "{setting}"?'
        if setting in owner.model_fields
        else "The settings are listed in docs/settings.md."
    )

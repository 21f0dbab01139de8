"""Turn a recipe's sample prompts into `preview_prompts`. Each of their options is taken, or reported as dropped."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from nbtrain.core.text import tidy
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.translation import Translation
from nbtrain.settings.preview_prompts import OPTIONS, PreviewOptions, split_options

# Options that become the job's own setting where all prompts agree on them.
_SETTINGS = {"s": "sample_steps", "l": "guidance"}


@dataclass(frozen=True)
class Sample:
    """One sample prompt, with its options under the trainer's names. A flag's name has its dashes, as in "--w"."""

    text: str
    options: dict[str, Any]

    @classmethod
    def of(cls, line: str, options: dict[str, Any]) -> Sample:
        """Return the prompt in `line`. The flags at its end overrule the other `options`."""
        text, flags = split_options(line)
        return cls(text, options | {f"--{name}": value for name, value in flags.items()})


def put_previews(recipe: Translation, model: Model, samples: list[Sample], letters: dict[str, str], name: str) -> None:
    """Set the previews from the option `name`. `letters` maps each of the trainer's options to nbtrain's flag."""
    samples = [sample for sample in samples if sample.text]
    if not samples:
        return
    all_flags = [_flags(recipe, model, sample, letters, name) for sample in samples]
    for letter, setting in _SETTINGS.items():
        values = {flags.get(letter) for flags in all_flags}
        if len(values) == 1 and None not in values:
            recipe.put(setting, values.pop(), name)
            for flags in all_flags:
                del flags[letter]

    lines = []
    for sample, flags in zip(samples, all_flags, strict=True):
        lines.append(" ".join([tidy(sample.text), *(f"--{letter} {value}" for letter, value in flags.items())]))
    recipe.put("preview_prompts", lines, name)


def _flags(recipe: Translation, model: Model, sample: Sample, letters: dict[str, str], name: str) -> dict[str, Any]:
    """Return the options of a sample that the model's previews can follow, by nbtrain's letters."""
    flags = {}
    for option, value in sample.options.items():
        if value is None or value is False or value in ("", []):
            continue
        label = f"{option} in {name}"
        letter = letters.get(option)
        if not letter:
            recipe.drop(label, f"previews of {model.family} have no such option")
        elif letter == "n" and not model.takes_negative_prompt:
            recipe.drop(label, "this model's guidance is distilled, so it takes no negative prompt")
        else:
            try:
                flags[letter] = _checked(model, letter, value)
            except (ValidationError, ValueError, TypeError, OverflowError):
                recipe.drop(label, "a preview cannot have that value")
    return flags


def _checked(model: Model, letter: str, value: Any) -> Any:
    """Return an option's value as nbtrain counts it. A side is rounded down, as the trainers do."""
    if letter in ("w", "h"):
        value = int(value) // model.side_multiple * model.side_multiple
    elif letter == "l":
        value = round(model.guidance(float(value)), 6)
    field = OPTIONS[letter]
    return getattr(PreviewOptions(**{field: value}), field)

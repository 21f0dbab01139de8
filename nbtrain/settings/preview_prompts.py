"""Read kohya's options at the end of a preview prompt, as in "a dog --n blurry --w 768 --d 1"."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nbtrain.core.errors import UserError
from nbtrain.settings.field_types import Amount, SampleSteps, Side

OPTIONS = {"n": "negative_prompt", "w": "width", "h": "height", "s": "steps", "l": "guidance", "d": "seed"}
# The place before an option: a space, two dashes and a letter.
_BEFORE_AN_OPTION = re.compile(r"\s(?=--[a-zA-Z])")


class PreviewOptions(BaseModel):
    """What one preview prompt sets for itself. None stands for the job's own setting."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    negative_prompt: str | None = None
    width: Side | None = None
    height: Side | None = None
    steps: SampleSteps | None = None
    guidance: Amount | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**63)


@dataclass(frozen=True)
class PreviewPrompt:
    """A preview's prompt, with its options."""

    text: str
    options: PreviewOptions = PreviewOptions()  # noqa: RUF009  # it is frozen
    is_typed: bool = True
    """False for a caption or the job's own prompt, which is read as in training: without weights or options."""

    @classmethod
    def parse(cls, line: str) -> PreviewPrompt:
        """Return the prompt in one of a job's `preview_prompts`. Raise `UserError` if an option's value is invalid."""
        text, values = split_options(line)
        known = {OPTIONS[letter]: value for letter, value in values.items() if letter in OPTIONS}
        try:
            return cls(text, PreviewOptions(**known))
        except ValidationError as error:
            problem = error.errors()[0]
            [letter] = [letter for letter, name in OPTIONS.items() if name == problem["loc"][0]]
            reason = problem["msg"].removeprefix("Input ")
            message = f'preview_prompts: --{letter} {reason}, not "{values[letter]}". Mend "{line[:80]}".'
            raise UserError.about("preview_prompts", message, "invalid_preview_option") from None


def split_options(line: str) -> tuple[str, dict[str, Any]]:
    """Return a line's prompt, and the text of each of its options by the option's name, known or not."""
    text, *options = _BEFORE_AN_OPTION.split(line)
    values = {}
    for option in options:
        name, *value = option.removeprefix("--").split(maxsplit=1)
        values[name.lower()] = "".join(value).strip()
    return text.strip(), values

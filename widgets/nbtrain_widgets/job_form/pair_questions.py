"""What the first screen asks of a job with pairs, in place of a name and a class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbtrain.settings.field_types import as_list
from nbtrain_widgets import parts
from nbtrain_widgets.job_form.fields import Labelled

_ASKED = {"edit": ("sources", "prompt"), "restore": ("degrade",)}
_QUESTIONS = {
    "sources": (
        "Before pictures",
        "among the photos",
        "Upload a zip with before/ and after/, or files such as a_before.png and a_after.png. Or give their folder."
        " For several sources, name each: person | jacket.",
    ),
    "prompt": ("Instruction", "edit the picture", 'What the edit does, such as "make it night". Captions overrule it.'),
    "degrade": ("Times smaller", "4", "nbtrain shrinks each photo by this factor, and the model learns to undo that."),
}


class PairQuestions(widgets.VBox):
    def __init__(self, on_change: Callable[[str, Any], None]) -> None:
        self.questions = {
            name: Labelled(label, widgets.Text(continuous_update=False, placeholder=usual), help_text)
            for name, (label, usual, help_text) in _QUESTIONS.items()
        }
        for name, question in self.questions.items():
            question.control.observe(lambda change, name=name: on_change(name, change["new"].strip()), "value")
            question.add_class(f"nbtrain-pair-{name}")
        super().__init__(list(self.questions.values()))

    def display(self, kind: str, typed: dict[str, Any]) -> None:
        """Show the questions that this kind of job asks, with what was typed."""
        for name, question in self.questions.items():
            question.display(" | ".join(map(str, as_list(typed.get(name)))))
            parts.show(question, name in _ASKED.get(kind, ()))

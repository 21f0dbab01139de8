"""The questions that a job leaves open, each with a button for every answer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import ipywidgets as widgets

from nbtrain.core.findings import Finding
from nbtrain.settings.job import NO_TRIGGER
from nbtrain_widgets import parts


@dataclass(frozen=True)
class _Wording:
    heading: str
    labels: dict[str | bool, str] = field(default_factory=dict)
    """By answer. Any other answer is its own label."""


_WORDINGS = {
    "trigger": _Wording("Which word calls up your subject?", {NO_TRIGGER: "There is no trigger word"}),
    "kohya_folders": _Wording(
        "Do the numbers in your folders' names count repeats?",
        {True: "Yes, as in kohya", False: "No, they are only names"},
    ),
    "sources": _Wording(
        "Are these before and after pairs?",
        {"auto": "Yes, learn the change", "off": "No, they are all just photos"},
    ),
    "use_model_captions": _Wording(
        "Train on the captions that a model wrote for another run?", {True: "Yes, use them", False: "No, do without"}
    ),
    "caption_lines": _Wording(
        "Do several lines make one caption?", {"join": "Yes, join them", "separate": "No, each is its own"}
    ),
    "caption_column": _Wording("Which column holds the captions?", {"off": "None of them"}),
    "add_trigger": _Wording(
        "No caption has the trigger word. Add it, or change Name?", {True: "Put it before each caption"}
    ),
    "class_images": _Wording("Does this folder hold class images? If so, click it."),
}
_BOX = {"border": f"1px solid {parts.AMBER}", "padding": "6px 10px", "margin": "4px 2px"}


class Answers(widgets.VBox):
    """No button stands out, since that would be a guess."""

    def __init__(self, settle: Callable[[str, str | bool], None]) -> None:
        super().__init__()
        self.settle = settle
        self.buttons: dict[tuple[str, str | bool], widgets.Button] = {}
        """By setting and answer."""
        self._questions: list[Finding] = []
        self.add_class("nbtrain-answers")

    def display(self, questions: list[Finding]) -> None:
        """Show each question with a button for each answer."""
        if questions == self._questions:
            return
        self._questions = questions
        self.buttons = {}
        self.children = [self._box(question) for question in questions]

    def _box(self, question: Finding) -> widgets.VBox:
        wording = _WORDINGS.get(question.setting, _Wording(f"Choose {question.setting}."))
        buttons = []
        for answer in question.answers:
            label = wording.labels.get(answer, str(answer))
            button = parts.button(label, functools.partial(self.settle, question.setting, answer))
            self.buttons[question.setting, answer] = button
            buttons.append(button)
        heading = widgets.HTML(f"<b>{parts.text(wording.heading)}</b>")
        reason = widgets.HTML(parts.text(str(question).rstrip(".") + ".", parts.GREY, small=True))
        return widgets.VBox([heading, parts.row(*buttons), reason], layout=_BOX)

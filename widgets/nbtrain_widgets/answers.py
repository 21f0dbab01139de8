"""Buttons that answer what a job is in doubt about."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable

import ipywidgets as widgets

from nbtrain.core.findings import Finding
from nbtrain_widgets import parts


class Answers(widgets.VBox):
    """A row of buttons for each question. The question itself stands above, among the form's problems."""

    def __init__(self, update: Callable[..., None]) -> None:
        super().__init__()
        self.update = update
        self._choices: dict[str, tuple[str | bool, ...]] = {}
        self.add_class("nbtrain-answers")

    def display(self, errors: list[Finding]) -> None:
        choices = {error.setting: error.answers for error in reversed(errors) if error.answers}
        if choices == self._choices:
            return
        self._choices = choices
        self.children = [self._row(setting, answers) for setting, answers in choices.items()]

    def _row(self, setting: str, answers: tuple[str | bool, ...]) -> widgets.Box:
        buttons = []
        for answer in answers:
            label = f"{setting} = {json.dumps(answer, ensure_ascii=False)}"
            buttons.append(parts.button(label, functools.partial(self.update, **{setting: answer}), primary=True))
        return parts.row(*buttons)

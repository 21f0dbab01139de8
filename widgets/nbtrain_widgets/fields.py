"""One control for each of the `Job`'s fields, chosen from its type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import ipywidgets as widgets

from nbtrain import Job
from nbtrain.settings.job import POLICIES
from nbtrain.settings.policy import Group
from nbtrain_widgets import parts

GROUPS = {
    group.value: tuple(name for name, policy in POLICIES.items() if policy.group is group)
    for group in Group
    if group not in (Group.FIRST_SCREEN, Group.NO_FIELD)
}


class Labelled(widgets.VBox):
    """A label and a control, above its help and its error."""

    def __init__(self, label: str, control: Any, help_text: str, *beside: Any) -> None:
        self.control, self.error = control, widgets.HTML(layout={"margin": "0 0 0 196px"})
        control.layout.width = "300px"
        name = widgets.Label(label, layout={"width": "190px"})
        help_line = widgets.HTML(parts.text(help_text, parts.GREY, small=True), layout={"margin": "0 0 4px 196px"})
        super().__init__([parts.row(name, control, *beside), self.error, help_line])
        self.complain("")

    def display(self, value: Any) -> None:
        self.control.value = str(value)

    def complain(self, message: str, warning: str = "") -> None:
        self.error.value = parts.text(message, parts.RED) + parts.text(warning, parts.AMBER)
        parts.show(self.error, message or warning)


class Field(Labelled):
    """Blank means the default. Numbers are typed as text, since number boxes clamp in silence."""

    def __init__(self, name: str, on_change: Callable[[str, Any], None]) -> None:
        field = Job.model_fields[name]
        self.name, self.choices = name, _choices(field.annotation)
        self.is_list = get_origin(field.annotation) is tuple
        if self.choices:
            control = widgets.Dropdown(
                options=[("default", ""), *((_shown(choice), choice) for choice in self.choices)], value=""
            )
        else:
            control = (widgets.Textarea if self.is_list else widgets.Text)(continuous_update=False)
        help_text = (field.description or "").replace("`", "")
        super().__init__(name, control, f"{help_text} One on each line." if self.is_list else help_text)
        control.observe(lambda _: on_change(name, self.setting), "value")

    @property
    def setting(self) -> Any:
        value = self.control.value
        if self.choices:
            return None if value == "" else value
        return ([line for line in value.splitlines() if line.strip()] if self.is_list else value.strip()) or None

    def display_setting(self, given: Any, default: Any) -> None:
        if self.choices:
            options = (
                (f"default ({_shown(default)})" if given is None else "default", ""),
                *self.control.options[1:],
            )
            if options != tuple(self.control.options):
                self.control.options = options
            self.control.value = given if given in self.choices else ""
        else:
            self.control.value, self.control.placeholder = _shown(given), _shown(default) or "\u200b"


def _choices(annotation: Any) -> list[Any] | None:
    """Every value of a type that has only a few; None if it has more."""
    if annotation is bool:
        return [True, False]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    members = [_choices(member) for member in get_args(annotation)]
    return [choice for member in members if member for choice in member] if members and all(members) else None


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

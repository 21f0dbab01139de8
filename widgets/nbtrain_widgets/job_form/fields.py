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
        self.control = control
        self.error = widgets.HTML(layout={"margin": "0 0 0 196px"})
        control.layout.width = "300px"
        name = widgets.Label(label, layout={"width": "190px"})
        help_line = widgets.HTML(parts.text(help_text, parts.GREY, small=True), layout={"margin": "0 0 4px 196px"})
        super().__init__([parts.row(name, control, *beside), self.error, help_line])
        self.complain("")

    def display(self, value: Any) -> None:
        """Show a value in the control."""
        self.control.value = str(value)

    def complain(self, message: str, warning: str = "") -> None:
        """Show an error and a warning under the control. Empty ones are hidden."""
        self.error.value = parts.text(message, parts.RED) + parts.text(warning, parts.AMBER)
        parts.show(self.error, message or warning)


class Field(Labelled):
    """The control for one setting. Blank means the default.

    Numbers are typed as text, since number boxes clamp in silence.
    """

    def __init__(self, name: str, on_change: Callable[[str, Any], None]) -> None:
        field = Job.model_fields[name]
        self.name = name
        self.choices = _choices(field.annotation)
        self.is_list = get_origin(field.annotation) is tuple
        help_text = (field.description or "").replace("`", "")
        if self.is_list:
            help_text += " One on each line."

        if self.choices:
            options = [(_shown(choice), choice) for choice in self.choices]
            control = widgets.Dropdown(options=[("default", ""), *options], value="")
        elif self.is_list:
            control = widgets.Textarea(continuous_update=False)
        else:
            control = widgets.Text(continuous_update=False)
        super().__init__(name, control, help_text)
        control.observe(lambda _: on_change(name, self.setting), "value")

    @property
    def setting(self) -> Any:
        """The value that was typed or chosen, or None for the default."""
        value = self.control.value
        if value == "":
            return None
        if self.choices:
            return value
        if self.is_list:
            return [line for line in value.splitlines() if line.strip()] or None
        return value.strip() or None

    def display_setting(self, given: Any, default: Any) -> None:
        """Show the value that the user has given, or else the default in grey."""
        if not self.choices:
            if isinstance(given, list | tuple) and not self.is_list:  # several places, in a box of one line
                given = " | ".join(map(str, given))
            self.control.value = _shown(given)
            self.control.placeholder = _shown(default) or "\u200b"  # ipywidgets' own blank placeholder
            return
        label = "default"
        if given is None:
            label += f" ({_shown(default)})"
        options = ((label, ""), *self.control.options[1:])
        if options != tuple(self.control.options):
            self.control.options = options
        self.control.value = given if given in self.choices else ""


def _choices(annotation: Any) -> list[Any] | None:
    """Return every value of a type that has only a few, or None if it has more."""
    if annotation is bool:
        return [True, False]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    choices = []
    for member in get_args(annotation):
        of_member = _choices(member)
        if not of_member:
            return None
        choices += of_member
    return choices or None


def _shown(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return str(value)

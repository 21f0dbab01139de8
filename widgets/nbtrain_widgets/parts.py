"""Small pieces that every widget uses.

Only plain boxes are used for layout: on Colab, other libraries can stop tabs and accordions from showing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from nbtrain import NbtrainError
from nbtrain.core.secrets import holds_token, refuse_tokens
from nbtrain.core.text import as_html

# Mid tones, which read on both the light and the dark theme.
RED = "#e5484d"
AMBER = "#c77700"
GREEN = "#30a46c"
BLUE = "#3e8bff"
GREY = "#8b8d98"


def text(content: str, colour: str = "inherit", small: bool = False) -> str:
    """Return HTML that shows `content` as plain text."""
    if not content:
        return ""
    style = f"color:{colour};line-height:1.4;white-space:pre-wrap;overflow-wrap:anywhere"
    if small:
        style += ";font-size:12px"
    return f'<div style="{style}">{as_html(content)}</div>'


def bar(share: float, colour: str) -> str:
    """Return HTML for a bar that is filled to `share`, from 0 to 1."""
    filled = f'<div style="width:{100 * min(1, max(0, share)):.1f}%;height:100%;background:{colour}"></div>'
    return f'<div style="height:10px;margin:4px 0;border-radius:5px;overflow:hidden;background:{GREY}44">{filled}</div>'


def row(*children: Any) -> Any:
    """Return a box that lays its children side by side, and wraps."""
    return widgets.Box(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def labelled(label: str, control: Any, width: str = "70px") -> Any:
    """Return a box with a control of that width after its label."""
    control.layout.width = width
    return widgets.HBox([widgets.Label(label), control], layout={"margin": "0 12px 0 0"})


def button(label: str, action: Callable[[], object], status: Any = None, primary: bool = False) -> Any:
    """Return a button that calls `action`.

    With a `status` widget, nbtrain's errors are shown there. The kernel would swallow them.
    """
    made = widgets.Button(description=label, button_style="primary" if primary else "", layout={"width": "auto"})

    def clicked(_: Any) -> None:
        try:
            action()
        except (NbtrainError, OSError) as error:
            if status is None:
                raise
            status.value = text(str(error), RED)

    made.on_click(clicked)
    return made


def show(widget: Any, visible: object) -> None:
    """Show or hide a widget."""
    widget.layout.display = None if visible else "none"


class Fold(widgets.VBox):
    """A heading that opens and closes what is under it. The contents are built when it is first opened."""

    def __init__(self, title: str, build: Callable[[], Sequence[Any]]) -> None:
        self.title = title
        self.build = build
        self.is_open = False
        self.heading = button(f"▸ {title}", self.toggle)
        self.body = widgets.VBox(layout={"display": "none"})
        self.heading.layout.align_self = "flex-start"
        self.heading.style.button_color = "transparent"
        super().__init__([self.heading, self.body])

    def toggle(self) -> None:
        """Open the fold, or close it."""
        self.is_open = not self.is_open
        self.body.children = self.body.children or tuple(self.build())
        self.heading.description = f"{'▾' if self.is_open else '▸'} {self.title}"
        show(self.body, self.is_open)


def wipe_tokens(*controls: object) -> None:
    """Empty each text box that holds a token, and refuse. A widget's state can be saved with the notebook."""
    boxes = [one for one in controls if isinstance(one, widgets.Text | widgets.Textarea) and holds_token(one.value)]
    typed = [box.value for box in boxes]
    for box in boxes:
        box.value = ""
    refuse_tokens({"What you typed": typed})

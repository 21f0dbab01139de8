"""`Bridge`: shows one of nbtrain's own scripts, and carries its requests to the kernel.

It is made of ipywidgets' text widgets alone, which every front end has. So it needs no extension, no reload after
installing, and no time limit to start. The other half is `static/bridge.js`.
"""

from __future__ import annotations

import functools
import html
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import traitlets

from nbtrain import NbtrainError
from nbtrain.core import hosts
from nbtrain.core.secrets import without_tokens
from nbtrain_widgets import parts

_STATIC = Path(__file__).with_name("static")
_ERRORS_KEPT = 20
Handlers = Mapping[str, Callable[..., object]]


class _Inbox(widgets.Textarea):
    """A hidden box that the script types its requests into."""

    value = traitlets.Unicode().tag(sync=True, echo_update=False)  # an upload must not travel back


class Bridge(widgets.VBox):
    """`scripts` are files in `static`, of which the last defines `start`. `handlers` answer its requests, by kind.

    The script reads what is published on the `channels`. `fallback` shows for as long as it has not started.
    """

    def __init__(
        self,
        scripts: Sequence[str],
        handlers: Handlers,
        channels: Sequence[str] = (),
        fallback: str = "",
        inboxes: int = 1,
    ) -> None:
        self.handlers = handlers
        self.published: dict[str, Any] = {}
        self._done: dict[str, int] = {}
        self._errors: dict[str, str] = {}
        self._channels = {name: widgets.HTML() for name in ("replies", *channels)}
        for name in self._channels:
            self.publish(name, None)
        # A widget holds a second change back until the kernel has taken the first, and a cell could overtake it.
        self.inboxes = [_Inbox() for _ in range(inboxes)]
        for inbox in self.inboxes:
            inbox.observe(self._receive, "value")
        wires = widgets.Box([*self.inboxes, *self._channels.values()], layout={"display": "none"})
        stage = widgets.HTML(_starter(scripts, len(wires.children), fallback), layout={"margin": "0"})
        super().__init__([stage, wires])
        self.add_class("nbtrain-bridge")

    def publish(self, channel: str, value: Any) -> None:
        """Send a value to the script. One that has not changed is not sent again."""
        self.published[channel] = value
        self._channels[channel].value = f'<i data-channel="{channel}" data-json="{html.escape(json.dumps(value))}"></i>'

    def _receive(self, change: dict[str, Any]) -> None:
        """A message repeats every request that has had no answer yet, so none is lost or done out of order."""
        if not change["new"]:
            return
        change["owner"].value = ""  # a widget's state can be saved with the notebook
        message = json.loads(change["new"])
        view = message["view"]
        for request in message["requests"]:
            if request["number"] > self._done.get(view, 0):
                self._done[view] = request["number"]
                self._answer(f"{view}-{request['number']}", request["kind"], request["content"])

    def _answer(self, name: str, kind: str, content: dict[str, Any]) -> None:
        try:
            self.handlers[kind](**content)
        except KeyboardInterrupt:
            self._errors[name] = "Stopped."
        except (NbtrainError, OSError) as error:
            self._errors[name] = without_tokens(str(error))
        except Exception as error:
            self._errors[name] = without_tokens(f"That failed with {type(error).__name__}: {error}")
            raise
        finally:
            self._errors = dict(list(self._errors.items())[-_ERRORS_KEPT:])
            self.publish("replies", {"done": dict(self._done), "errors": self._errors})


class ControlsScript(Bridge):
    """For the box around it: marks a button as busy from its click, and takes out tooltips that read "null"."""

    def __init__(self) -> None:
        super().__init__(["controls.js"], {"ping": lambda: None})
        parts.show(self, False)


def _starter(scripts: Sequence[str], wires: int, fallback: str) -> str:
    """Return HTML that runs the scripts. An HTML widget runs no script element, but does run a picture's handler."""
    lines = [f"const LARGEST_MESSAGE = {_largest_message()};", *map(_read, ["bridge.js", *scripts])]
    source = "\n".join([*lines, f"boot(starter, {wires}, start);"])
    return (
        f"<style>{_read('form.css')}</style><div>{parts.text(fallback, parts.GREY)}"
        f'<img hidden alt="" src="data:," data-source="{html.escape(source)}"'
        " onerror=\"new Function('starter', this.dataset.source)(this)\"></div>"
    )


def _largest_message() -> int:
    """Return a size in bytes that surely arrives. Colab drops a message of 1 MB in silence, and Jupyter one of 10."""
    if hosts.on_colab() or hosts.on_kaggle():
        return 900_000
    return 4_000_000


@functools.cache
def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")

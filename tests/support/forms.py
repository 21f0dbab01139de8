"""Drive the widgets through their controls, and through the requests that their scripts send."""

import base64
import itertools
import json

import ipywidgets
from nbtrain_widgets.job_form.fields import GROUPS

_numbers = itertools.count(1)


def everything_in(widget):
    return [widget, *(inner for child in getattr(widget, "children", ()) for inner in everything_in(child))]


def page(widget):
    """Return the HTML that the widget shows or hands to its scripts, without the scripts themselves."""
    values = [part.value for part in everything_in(widget) if isinstance(part, ipywidgets.HTML)]
    return "\n".join(value for value in values if "data-source=" not in value)


def fill(form, **values):
    for name, value in values.items():
        if name not in form.questions and name not in form.fields:
            form.folds[next(title for title, names in GROUPS.items() if name in names)].heading.click()
        (form.questions | form.fields)[name].control.value = value


def ask(bridge, kind, **content):
    """Send one request as the browser does, and return its error, if it has one."""
    number = next(_numbers)
    request = {"number": number, "kind": kind, "content": content}
    bridge.inboxes[0].value = json.dumps({"view": "test", "requests": [request]})
    assert bridge.published["replies"]["done"]["test"] == number
    return bridge.published["replies"]["errors"].get(f"test-{number}")


def upload(form, files):
    content = b"".join(files.values())
    ask(form.grid, "begin", batch="x", files=[[name, len(one)] for name, one in files.items()])
    for offset in range(0, len(content), 5000):
        piece = base64.b64encode(content[offset : offset + 5000]).decode()
        assert ask(form.grid, "piece", batch="x", offset=offset, data=piece) is None
    return ask(form.grid, "end", batch="x")

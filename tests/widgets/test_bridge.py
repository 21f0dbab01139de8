"""The kernel's half of the bridge to nbtrain's scripts."""

import json
from pathlib import Path

import pytest
from nbtrain_widgets import JobForm
from nbtrain_widgets.bridge import Bridge
from support.forms import ask, everything_in, upload
from support.helpers import noise_png
from support.hub_server import WRITE_TOKEN


def test_a_request_that_comes_again_is_done_once_and_in_order():
    done = []
    bridge = Bridge([], {"note": lambda text: done.append(text)}, inboxes=2)
    requests = [{"number": number, "kind": "note", "content": {"text": number}} for number in (1, 2, 3)]
    for inbox, view, count in ((0, "a", 1), (1, "a", 3), (0, "a", 2), (0, "b", 1)):
        bridge.inboxes[inbox].value = json.dumps({"view": view, "requests": requests[:count]})
    assert (done, bridge.published["replies"]["done"]) == ([1, 2, 3, 1], {"a": 3, "b": 1})


def test_even_a_fault_of_nbtrains_own_is_answered():
    bridge = Bridge([], {"divide": lambda: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        ask(bridge, "divide")
    assert "ZeroDivisionError" in str(bridge.published["replies"]["errors"])


def test_an_upload_is_answered_and_an_edit_sends_no_picture_again():
    form, content, sent = JobForm("project", model="practice"), noise_png(), []
    assert (upload(form, {"a.png": content}), Path("project/photos/a.png").read_bytes()) == (None, content)
    assert "broke off" in ask(form.grid, "piece", batch="x", offset=0, data="")
    for name, channel in form.grid._channels.items():
        channel.observe(lambda _, name=name: sent.append(name), "value")
    ask(form.grid, "edit", file="a.png", caption="sks, edited")
    assert (sent, form.job.captions) == (["page", "replies"], {"a.png": "sks, edited"})


def test_a_token_that_is_typed_into_the_grid_stays_in_no_widget():
    form = JobForm("project", model="practice")
    upload(form, {"a.png": noise_png()})
    ask(form.grid, "edit", file="a.png", caption=WRITE_TOKEN)
    ask(form.grid, "show", search=WRITE_TOKEN)
    assert ask(form.grid, "begin", batch="x", files=[[WRITE_TOKEN, 1]])
    assert WRITE_TOKEN not in json.dumps([part.get_state() for part in everything_in(form)], default=str)

"""The form's five questions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbtrain.core.families.catalog import PRESETS
from nbtrain.projects.draft import KINDS
from nbtrain_widgets.job_form.fields import Labelled


def questions(on_change: Callable[[str, Any], None]) -> dict[str, Labelled]:
    """Return a labelled control for each question, by the answer or setting that it is for."""
    kinds = widgets.Dropdown(options=[(label, kind) for kind, label in KINDS.items()])
    presets = widgets.Dropdown(
        options=[("presets", ""), *((name, name) for name in PRESETS)], value="", layout={"width": "110px"}
    )

    def choose_preset(change: dict[str, Any]) -> None:
        if change["new"]:
            presets.value = ""
            on_change("model", change["new"])

    presets.observe(choose_preset, "value")
    made = {
        "kind": Labelled("What to teach", kinds, ""),
        "images": Labelled(
            "Photos",
            _text_box("the uploads, below"),
            "Upload them below, or give a folder, a zip or a Hub data set. Relative paths start in the project.",
        ),
        "name": Labelled(
            "Name", _text_box(""), "The trigger word. Choose one that means nothing yet, such as sks or zwx."
        ),
        "category": Labelled(
            "Class",
            _text_box("dog"),
            "What your subject is, in a word. It keeps the model from turning every dog into yours.",
        ),
        "model": Labelled(
            "Base model",
            _text_box("sd15"),
            "A preset, a Hub id, a Civitai link, a diffusers folder or a .safetensors file.",
            presets,
        ),
    }
    for name, question in made.items():
        question.control.observe(lambda change, name=name: on_change(name, change["new"]), "value")
        question.add_class(f"nbtrain-{name}")
    return made


def _text_box(placeholder: str) -> widgets.Text:
    return widgets.Text(continuous_update=False, placeholder=placeholder)

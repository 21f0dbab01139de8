"""The tutorials that ship with nbtrain."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.files import read_json
from nbtrain.core.secrets import holds_token, without_tokens
from nbtrain.practice.demo import practice_settings
from nbtrain.projects.draft import ANSWERS, Draft
from nbtrain.settings.validation import did_you_mean

FORM_CALL = re.compile(r"(?ms)^form = JobForm\(.*\)$")
Notebook = dict[str, Any]
Cell = dict[str, Any]


@dataclass(frozen=True)
class Tutorial:
    """One of the notebooks in `notebooks/`."""

    name: str
    model: str
    extras: list[str] = field(default_factory=list)
    """Optional packages that its first cell installs."""
    has_subject: bool = True

    @property
    def is_practice(self) -> bool:
        """Whether it runs on the practice model."""
        return self.model == "practice"

    def settings(self) -> dict[str, Any]:
        """Return the settings that its form starts with, but for the photos and the output."""
        [cell] = [cell["source"] for cell in self.read()["cells"] if FORM_CALL.search(cell["source"])]
        calls = [node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Call)]
        call = next(call for call in calls if ast.unparse(call.func) == "JobForm")
        given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords if keyword.arg}
        answers = {name: given.pop(name) for name in ANSWERS if name in given}
        settings = Draft(**answers, settings=given).merged()
        settings["model"] = self.model
        if self.is_practice and self.has_subject:
            settings |= practice_settings(recipe="fast")
        return {name: value for name, value in settings.items() if name not in ("images", "output")}

    def read(self) -> Notebook:
        """Return the notebook, without the outputs that running it in a checkout has left."""
        package = Path(__file__).parents[1]
        home = package / "notebooks"
        if not home.is_dir():  # a checkout has them beside the package
            home = package.parent / "notebooks"
        notebook = dict(read_json(home / f"{self.name}.ipynb"))
        notebook["metadata"].pop("widgets", None)
        for cell in notebook["cells"]:
            cell["metadata"] = {}
            cell["source"] = "".join(cell["source"])
            if cell["cell_type"] == "code":
                cell |= {"outputs": [], "execution_count": None}
        if holds_token(notebook):
            raise UserError(f"{home / self.name}.ipynb holds what looks like an access token. Take it out.")
        return notebook


DATASETS = "datasets>=4"
TAGGER = "onnxruntime>=1.18"
TUTORIALS = {
    tutorial.name: tutorial
    for tutorial in (
        Tutorial("quickstart", "practice"),
        Tutorial("sd15_lora", "sd15"),
        Tutorial("sd15_full_dreambooth", "sd15"),
        Tutorial("sdxl_lora", "sdxl"),
        Tutorial("sdxl_character", "illustrious", [TAGGER]),
        Tutorial("flux_lora", "flux2-klein"),
        Tutorial("captioned_dataset", "sd15", [DATASETS]),
        Tutorial("pairs", "practice", has_subject=False),
    )
}


def named(name: str) -> Tutorial:
    """Return the tutorial of that name, however it is spelled. Raises `UserError` if there is none."""
    word = Path(str(name).strip()).name.removesuffix(".ipynb").lower().replace("-", "_")
    if word not in TUTORIALS:
        raise UserError(
            f'There is no tutorial called "{without_tokens(str(name))}".{did_you_mean(word, TUTORIALS)} Choose one of'
            f" {', '.join(TUTORIALS)}."
        )
    return TUTORIALS[word]


def nearest(family: str, method: str, kind: str, model: str) -> str:
    """Return the tutorial whose text suits a job best. `kind` is the form's first answer."""
    if kind in ("edit", "restore"):
        return "pairs"
    if model == "practice":
        return "quickstart"
    if kind == "captioned":
        return "captioned_dataset"
    if kind == "character":
        return "sdxl_character"
    if method == "full":
        return "sd15_full_dreambooth"
    return FAMILIES.get(family, FAMILIES["sd15"]).tutorial

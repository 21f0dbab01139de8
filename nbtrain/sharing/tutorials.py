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
    name: str
    model: str
    extras: list[str] = field(default_factory=list)
    """Optional packages that its first cell installs."""
    has_subject: bool = True

    @property
    def is_practice(self) -> bool:
        return self.model == "practice"

    def settings(self) -> dict[str, Any]:
        """Those that its form starts with, but for the photos and the output."""
        [cell] = [cell["source"] for cell in self.read()["cells"] if FORM_CALL.search(cell["source"])]
        call = next(
            node for node in ast.walk(ast.parse(cell)) if getattr(getattr(node, "func", None), "id", "") == "JobForm"
        )
        assert isinstance(call, ast.Call)
        given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords if keyword.arg}
        own = {"model": self.model} | (
            practice_settings(recipe="fast") if self.is_practice and self.has_subject else {}
        )
        draft = Draft(**{name: given.pop(name) for name in ANSWERS if name in given}, settings=given)
        return {name: value for name, value in (draft.merged() | own).items() if name not in ("images", "output")}

    def read(self) -> Notebook:
        """Without what running it in a checkout has left in it."""
        package = Path(__file__).parents[1]
        home = package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
        notebook = dict(read_json(home / f"{self.name}.ipynb"))
        notebook["metadata"].pop("widgets", None)
        for cell in notebook["cells"]:
            cell["metadata"], cell["source"] = {}, "".join(cell["source"])
            if cell["cell_type"] == "code":
                cell |= {"outputs": [], "execution_count": None}
        if holds_token(notebook):
            raise UserError(f"{home / self.name}.ipynb holds what looks like an access token. Take it out.")
        return notebook


DATASETS, TAGGER = "datasets>=4", "onnxruntime>=1.18"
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
    word = Path(str(name).strip()).name.removesuffix(".ipynb").lower().replace("-", "_")
    if word not in TUTORIALS:
        raise UserError(
            f'There is no tutorial called "{without_tokens(str(name))}".{did_you_mean(word, TUTORIALS)} Choose one of'
            f" {', '.join(TUTORIALS)}."
        )
    return TUTORIALS[word]


def nearest(family: str, method: str, kind: str, model: str) -> str:
    """The tutorial whose text suits a job best. `kind` is the form's first answer."""
    if kind in ("edit", "restore"):
        return "pairs"
    if model == "practice":
        return "quickstart"
    if kind in ("captioned", "character"):
        return "captioned_dataset" if kind == "captioned" else "sdxl_character"
    return "sd15_full_dreambooth" if method == "full" else FAMILIES.get(family, FAMILIES["sd15"]).tutorial

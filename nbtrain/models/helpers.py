"""The models that look at photos: DINOv2, image-text models and taggers."""

from __future__ import annotations

import importlib.util
import math
import os
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import without_tokens
from nbtrain.models import downloads
from nbtrain.models.base import HubLocation
from nbtrain.models.configs import read_config
from nbtrain.models.header import read_header

DINO = HubLocation("facebook/dinov2-small")
SMALL_CAPTIONER, LARGE_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-Instruct"
TAGGER = "SmilingWolf/wd-swinv2-tagger-v3"
TAGGER_FILES = ("model.onnx", "selected_tags.csv")


def fetch_dino() -> Path:
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        file = downloads.download(DINO, name)
    return file.parent


@dataclass(frozen=True)
class CaptionModel:
    name: str
    """As the captions are marked."""
    place: Path | HubLocation
    files: list[str]
    is_tagger: bool
    parameters: int
    """0 where only a download would tell."""

    def fetch(self) -> Path:
        if isinstance(self.place, Path):
            return self.place
        folder = downloads.download(self.place, self.files[0]).parent
        for name in self.files[1:]:
            downloads.download(HubLocation(self.place.repo, folder.name), name)
        return folder


def describe_caption_model(name: str) -> CaptionModel:
    """From its small files, without its weights."""
    place = Path(name) if os.path.isabs(name) else downloads.hub_location(name, None)
    if place is None or (isinstance(place, Path) and not place.is_dir()):
        raise UserError(f'caption_model is {without_tokens(name)}. Give "auto", "wd", a Hub id or a model\'s folder.')
    if name == TAGGER:
        _require_onnx()
    names = (
        os.listdir(place) if isinstance(place, Path) else downloads.names_in("", downloads.list_files(place, _is_whole))
    )
    label = place.name if isinstance(place, Path) else place.repo
    if set(TAGGER_FILES) <= set(names):
        _require_onnx()
        return CaptionModel(label, place, list(TAGGER_FILES), True, 0)
    weights = downloads.weight_files(names)[0]
    if not (weights and "config.json" in names and _sees_pictures(_small_file(place, "config.json"))):
        raise UserError(
            f"caption_model is {label}, which is neither an image-text model of transformers nor a WD tagger. Try"
            f" {SMALL_CAPTIONER}."
        )
    headers = [
        read_header(place / file)
        if isinstance(place, Path)
        else downloads.header(HubLocation(place.repo, place.revision, file))
        for file in weights
        if file.endswith(".safetensors")
    ]
    files = downloads.component_files(names, with_weights=True) + [file for file in names if file.endswith(".model")]
    return CaptionModel(
        label, place, files, False, sum(math.prod(shape) for one in headers for shape in one.shapes.values())
    )


def _small_file(place: Path | HubLocation, name: str) -> Path:
    return place / name if isinstance(place, Path) else downloads.download(place, name)


def _sees_pictures(file: Path) -> bool:
    config = read_config(file)
    return config.get("model_type") == "vision-encoder-decoder" or any(
        "vis" in key or "image_token" in key for key in config
    )


def _is_whole(names: list[str]) -> bool:
    return set(TAGGER_FILES) <= set(names) or downloads.has_all_weights(names)


def _require_onnx() -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        raise UserError("A WD tagger needs the onnxruntime package. Run `pip install onnxruntime`.")

"""Describe and download the models that analyse photos: DINOv2, captioning models and taggers."""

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
SMALL_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
LARGE_CAPTIONER = "HuggingFaceTB/SmolVLM-Instruct"
TAGGER = "SmilingWolf/wd-swinv2-tagger-v3"
TAGGER_FILES = ("model.onnx", "selected_tags.csv")


def fetch_dino() -> Path:
    """Download DINOv2, and return its folder."""
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        file = downloads.download(DINO, name)
    return file.parent


@dataclass(frozen=True)
class CaptionModel:
    """An image-text model or a WD tagger, in a local folder or on the Hub."""

    name: str
    """The name that is stored with the captions that it writes."""
    place: Path | HubLocation
    files: list[str]
    is_tagger: bool
    parameters: int
    """The number of parameters, or 0 if only a download would tell."""

    def fetch(self) -> Path:
        """Download the model's files, all from one commit, and return their folder."""
        if isinstance(self.place, Path):
            return self.place
        folder = downloads.download(self.place, self.files[0]).parent
        for name in self.files[1:]:
            downloads.download(HubLocation(self.place.repo, folder.name), name)
        return folder


def describe_caption_model(name: str) -> CaptionModel:
    """Return the captioning model of a Hub id or a folder, without downloading its weights."""
    place: Path | HubLocation | None = Path(name)
    if not os.path.isabs(name):
        place = downloads.hub_location(name, None)
    if place is None or (isinstance(place, Path) and not place.is_dir()):
        raise UserError(
            f'caption_model is {without_tokens(name)}. Give "auto", "wd", a Hub id or a model\'s folder.',
            code="unknown_caption_model",
        )
    if name == TAGGER:
        _require_onnx()

    if isinstance(place, Path):
        label = place.name
        names = os.listdir(place)
    else:
        label = place.repo
        names = downloads.names_in("", downloads.list_files(place, _is_complete))
    if set(TAGGER_FILES) <= set(names):
        _require_onnx()
        return CaptionModel(label, place, list(TAGGER_FILES), is_tagger=True, parameters=0)

    weights, _ = downloads.weight_files(names)
    if not (weights and "config.json" in names and _takes_images(place)):
        raise UserError(
            f"caption_model is {label}, which is neither an image-text model of transformers nor a WD tagger. Try"
            f" {SMALL_CAPTIONER}.",
            code="not_a_caption_model",
        )
    parameters = sum(_count_parameters(place, file) for file in weights if file.endswith(".safetensors"))
    files = downloads.component_files(names, with_weights=True)
    files += [file for file in names if file.endswith(".model")]  # SentencePiece tokenizers
    return CaptionModel(label, place, files, is_tagger=False, parameters=parameters)


def _count_parameters(place: Path | HubLocation, file: str) -> int:
    if isinstance(place, Path):
        header = read_header(place / file)
    else:
        header = downloads.header(HubLocation(place.repo, place.revision, file))
    return sum(math.prod(shape) for shape in header.shapes.values())


def _takes_images(place: Path | HubLocation) -> bool:
    if isinstance(place, Path):
        config = read_config(place / "config.json")
    else:
        config = read_config(downloads.download(place, "config.json"))
    if config.get("model_type") == "vision-encoder-decoder":
        return True
    # Such as "vision_config", "visual" and "image_token_id".
    return any("vis" in key or "image_token" in key for key in config)


def _is_complete(names: list[str]) -> bool:
    return set(TAGGER_FILES) <= set(names) or downloads.has_all_weights(names)


def _require_onnx() -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        raise UserError("A WD tagger needs the onnxruntime package. Run `pip install onnxruntime`.")

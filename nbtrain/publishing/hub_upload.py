"""Collect the files of one push: the weights without anything private, the gallery, the job and the card."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.files import read_json
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.loras.privacy import BASE_NAME_KEY, TAGS_KEY, THUMBNAIL_KEY
from nbtrain.models.header import copy_without, read_header
from nbtrain.publishing import card
from nbtrain.publishing.gallery import Gallery, as_thumbnail
from nbtrain.publishing.hub_ownership import JOB_FILE, Files, with_file_list
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record
from nbtrain.settings.private import config_without_paths, holds_path, is_config


@dataclass(frozen=True)
class Upload:
    """Everything that one push is made from."""

    record: Record
    """The run's record, with the settings that the step was trained with."""
    weights: Entry
    gallery: Gallery
    with_tags: bool
    unfinished_steps: int | None
    """The steps that the run is to have, if it has not done them all."""

    @contextmanager
    def files(self, repo_id: str) -> Iterator[Files]:
        """Yield all that goes to the repo. Copies that were made for it last as long as the block."""
        with tempfile.TemporaryDirectory(prefix="nbtrain-push-") as scratch:
            if self.weights.kind == "folder":
                weight_name = None
                files = self._model_files()
            else:
                weight_name = f"{repo_id.rpartition('/')[2]}.safetensors"
                files = self._lora_files(weight_name, Path(scratch))
            prompts = {}
            for index, (file, prompt) in enumerate(self.gallery.items()):
                files[f"images/{index}.png"] = file
                prompts[f"images/{index}.png"] = prompt
            text = card.model_card(self.record, repo_id, weight_name, self.weights.step, prompts, self.unfinished_steps)
            files[JOB_FILE] = card.shared_job(self.record).encode()
            files["README.md"] = text.encode()
            yield with_file_list(files)

    def _model_files(self) -> Files:
        """Return the files that the manifest lists, with no path left in a config."""
        files: Files = {}
        for file in self.weights.paths:
            name = file.relative_to(self.weights.path).as_posix()
            files[name] = file
            if is_config(file):
                config = read_json(file)
                portable = config_without_paths(config)
                if portable != config:
                    files[name] = json.dumps(portable, indent=1).encode()
        return files

    def _lora_files(self, weight_name: str, scratch: Path) -> Files:
        """Return the LoRA, and any second file of a DoRA or an embedding, under their names in the repo."""
        files: Files = dict(zip(self.weights.renamed(weight_name).files, self.weights.paths, strict=True))
        private = private_keys(self.weights.path, self.with_tags, list(self.gallery))
        if private:
            copy = scratch / weight_name
            with explaining_full_disk(copy):
                copy_without(self.weights.path, copy, private)
            files[weight_name] = copy
        return files


def private_keys(lora: Path, with_tags: bool, public_pictures: list[Path]) -> list[str]:
    """Return the keys of an exported LoRA's metadata that must not be passed on.

    Its thumbnail is kept only if it shows one of `public_pictures`.
    """
    metadata = read_header(lora).metadata
    keys = []
    if TAGS_KEY in metadata and not with_tags:
        keys.append(TAGS_KEY)
    if THUMBNAIL_KEY in metadata and metadata[THUMBNAIL_KEY] not in map(as_thumbnail, public_pictures):
        keys.append(THUMBNAIL_KEY)
    if holds_path(metadata.get(BASE_NAME_KEY, "")):
        keys.append(BASE_NAME_KEY)
    return keys

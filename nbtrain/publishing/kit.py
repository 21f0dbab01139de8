"""Write the folder and the zip that a Civitai upload needs: the LoRA, its samples and a description."""

from __future__ import annotations

import os
import re
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nbtrain.core import pictures
from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import file_digest, files_under, numbered, scratch_beside
from nbtrain.core.text import as_html
from nbtrain.loras.embeddings import embedding_beside
from nbtrain.loras.privacy import THUMBNAIL_KEY
from nbtrain.models.header import copy_with_metadata, read_header
from nbtrain.publishing.gallery import Gallery, as_thumbnail
from nbtrain.publishing.hub_upload import private_keys
from nbtrain.publishing.listing import Listing, base_name
from nbtrain.publishing.parameters import Resources, parameters
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record
from nbtrain.runs.safe_files import Say

FOLDER = "civitai"
DESCRIPTION = "description.txt"
# What Civitai does not allow in the name of a LoRA in a prompt.
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]+")
_LONGEST_NAME = 80


@dataclass(frozen=True, repr=False)
class Kit:
    """All that an upload to Civitai needs. A notebook shows its pictures and its description."""

    folder: Path
    zip: Path
    """The same files, to download at once."""
    lora: Path
    gallery: Gallery
    """The run's pictures that were taken, each with its prompt."""
    left_out: Gallery
    """Pictures that the user has unticked."""

    @property
    def description(self) -> str:
        """The text to paste into the model's page."""
        return (self.folder / DESCRIPTION).read_text(encoding="utf-8")

    def to_json(self) -> dict[str, Any]:
        """Return what `nbtrain export --civitai --json` prints."""
        return {"folder": str(self.folder), "zip": str(self.zip), "weights": str(self.lora)}

    def __repr__(self) -> str:
        names = [file.name for file in files_under(self.folder)]
        return f"{listing(f'Upload the files in {self.folder} to Civitai:', names)}\nThey are also in {self.zip}"

    def _repr_html_(self) -> str:
        tiles = [(pictures.load(file), prompt) for file, prompt in self.gallery.items()]
        return f"<pre>{as_html(repr(self))}\n\n{as_html(self.description)}</pre>{pictures.html_grid(tiles)}"


def require_own_pictures(gallery: Gallery, weights: Entry, record: Record) -> None:
    """Raise `UserError` for a picture that this LoRA did not draw by itself. Its text would claim that it had."""
    for file in gallery:
        segment_id, step = pictures.origin(file)
        is_of_this_step = step == weights.step and record.includes_output(segment_id, step)
        if not is_of_this_step or "further_loras" in pictures.notes(file):
            raise UserError(
                f"{file} was not drawn with step {weights.step} of this run alone. Leave it out, or export its step.",
                code="drawn_with_other_weights",
            )


@dataclass(frozen=True)
class KitWriter:
    """Everything that one kit is made from."""

    run: Path
    record: Record
    """The run's record, with the settings that the step was trained with."""
    weights: Entry
    listing: Listing
    gallery: Gallery
    with_tags: bool
    model_file: Path | None
    """The base model, if it is a single file."""

    def write(self, left_out: Gallery, say: Say) -> Kit:
        """Write the kit in place of an earlier one of that name. If the user has changed that, it gets a new name."""
        title = _NOT_IN_A_NAME.sub("_", self.listing.title)[:_LONGEST_NAME].strip("_.-") or "lora"
        name = f"{title}-{self.weights.step}"
        # Numbering the zip keeps a dot in the title from passing for the start of an ending.
        archives = numbered(self.run / FOLDER / f"{name}.zip")
        archive = next(path for path in archives if self._is_ours(path) and self._is_ours(path.with_suffix("")))
        folder = archive.with_suffix("")
        if folder.name != name:
            say(f"{folder.with_name(name)} or its zip has been changed since it was written, so it stays as it is.")
        with scratch_beside(folder) as new_folder, scratch_beside(archive) as new_archive:
            new_folder.mkdir()
            self._fill(new_folder, name)
            with zipfile.ZipFile(new_archive, "w") as zipped:
                for file in files_under(new_folder):
                    zipped.write(file, file.name)
            if folder.exists():
                shutil.rmtree(folder)
            new_folder.replace(folder)
            new_archive.replace(archive)
        for file in [*files_under(folder), archive]:
            self.listing.written[self._key(file)] = file_digest(file)
        self.listing.save(self.run)
        return Kit(folder, archive, folder / f"{name}.safetensors", self.gallery, left_out)

    def _fill(self, folder: Path, name: str) -> None:
        lora = folder / f"{name}.safetensors"
        source = self.weights.path
        private = private_keys(source, self.with_tags, public_pictures=[])
        metadata = {key: text for key, text in read_header(source).metadata.items() if key not in private}
        if self.gallery:
            metadata[THUMBNAIL_KEY] = as_thumbnail(next(iter(self.gallery)))
        copy_with_metadata(source, lora, metadata | self.listing.metadata() | {"ss_output_name": name})
        if embedding_beside(source) in self.weights.paths:
            shutil.copyfile(embedding_beside(source), embedding_beside(lora))

        resources = Resources.of(lora, base_name(self.record), self.model_file)
        for number, file in enumerate(self.gallery, 1):
            text = PngInfo()
            text.add_text("parameters", parameters(pictures.notes(file), self.record, resources))
            picture = pictures.load(file)
            only_pixels = Image.frombytes(picture.mode, picture.size, picture.tobytes())
            only_pixels.save(folder / f"sample-{number}.png", pnginfo=text)
        (folder / DESCRIPTION).write_text(self.listing.as_text(self.record, self.weights.step), encoding="utf-8")

    def _is_ours(self, path: Path) -> bool:
        """Return whether the path is free, or holds only what an earlier export wrote."""
        if not os.path.lexists(path):
            return True
        files = files_under(path)
        if path.is_symlink() or not files:
            return False
        return all(self.listing.written.get(self._key(file)) == file_digest(file) for file in files)

    def _key(self, file: Path) -> str:
        return file.relative_to(self.run).as_posix()

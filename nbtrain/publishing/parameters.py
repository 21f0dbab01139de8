"""Write a picture's settings as A1111's `parameters` text, which Civitai reads to link the picture to its LoRA."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.files import file_digest
from nbtrain.data.captions.subject_prompts import as_in_a1111
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job
from nbtrain.settings.samplers import SAMPLERS

# Such as "<lora:style:0.8>".
_LORA_TAG = re.compile(r"<(lora|lyco|hypernet):[^<>]{1,200}>")
_FILE_HASH_DIGITS = 10
_TENSOR_HASH_DIGITS = 12
_ENDS_A_VALUE = str.maketrans(',:"\n', "____")  # quoting would not do, since Civitai reads quotes as a list


@dataclass(frozen=True)
class Resources:
    """The LoRA and the base model that pictures were drawn with, by their names and hashes."""

    lora_name: str
    lora_file_hash: str
    """Of the whole file. Civitai calls it AutoV2."""
    lora_tensor_hash: str
    """Of the bytes after the header, which is how A1111 knows a LoRA."""
    model_name: str
    model_file_hash: str | None
    """Only a single file has one."""

    @classmethod
    def of(cls, lora: Path, model_name: str, model_file: Path | None) -> Self:
        """Hash the files."""
        with lora.open("rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little"))
            tensor_hash = hashlib.file_digest(file, "sha256").hexdigest()[:_TENSOR_HASH_DIGITS]
        model_hash = None
        if model_file:
            model_hash = file_digest(model_file)[:_FILE_HASH_DIGITS]
        return cls(lora.stem, file_digest(lora)[:_FILE_HASH_DIGITS], tensor_hash, model_name, model_hash)


def parameters(notes: dict[str, str], record: Record, resources: Resources) -> str:
    """Return the text for a picture with these notes: its prompt, any negative prompt, and a line of settings."""
    job = Job(**record.job)

    def as_typed(prompt: str) -> str:
        # A tag that the user typed was read as plain words, and Civitai would take it for a LoRA that was used.
        line = " ".join(_LORA_TAG.sub("", prompt).split())
        if FAMILIES[record.base.family].reads_in_chunks:
            return as_in_a1111(line, job)
        return line

    is_lora = job.training_method.adapts_layers  # an embedding is called up by its word, and has no tag
    lines = [as_typed(notes["prompt"])]
    if is_lora:
        lines[0] += f" <lora:{resources.lora_name}:{float(notes.get('strength', 1)):g}>"
    if notes.get("negative_prompt"):
        lines.append(f"Negative prompt: {as_typed(notes['negative_prompt'])}")

    settings = {
        "Steps": notes["steps"],
        "Sampler": SAMPLERS[notes.get("sampler", job.sampler)].label,
        "CFG scale": f"{float(notes['guidance']):g}",
        "Seed": notes["seed"],
        "Size": f"{notes['width']}x{notes['height']}",
        "Model hash": resources.model_file_hash,
        "Model": resources.model_name.translate(_ENDS_A_VALUE),
        "Clip skip": job.clip_skip,
        "Denoising strength": notes.get("denoise"),
        "Hires upscale": notes.get("hires"),
        "Hires upscaler": "Lanczos" if "hires" in notes else None,
        "RNG": "CPU",
    }
    if is_lora:
        settings["Lora hashes"] = f'"{resources.lora_name}: {resources.lora_tensor_hash}"'
        hashes = {f"lora:{resources.lora_name}": resources.lora_file_hash}
    else:
        hashes = {f"embed:{resources.lora_name}": resources.lora_file_hash}
    if resources.model_file_hash:
        hashes["model"] = resources.model_file_hash
    fields = [f"{name}: {value}" for name, value in settings.items() if value is not None]
    lines.append(", ".join([*fields, f"Hashes: {json.dumps(hashes)}"]))
    return "\n".join(lines)

"""What a LoRA's files hold, whatever model it is for: pairs of matrices, and where each one's alpha is said."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain.core.errors import UserError
from nbtrain.core.files import digest
from nbtrain.core.text import decode_text
from nbtrain.models.header import Header, fingerprint, read_header

PEFT_WEIGHTS, PEFT_CONFIG, PEFT_METADATA = "adapter_model.safetensors", "adapter_config.json", "lora_adapter_metadata"
_PARTS = ("unet", "transformer", "text_encoder", "text_encoder_2")
_ROLES = {
    "down": r"(?:\.lora_A(?:\.\w+)?|\.lora_down|[._]lora(?:_linear_layer)?\.down)\.weight",
    "up": r"(?:\.lora_B(?:\.\w+)?|\.lora_up|[._]lora(?:_linear_layer)?\.up)\.weight",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.alpha",
    "lengths": r"\.dora_scale|\.lora_magnitude_vector(?:\.\w+){0,2}",
}
_KEY = re.compile("(?:" + "|".join(f"(?P<{role}>{pattern})" for role, pattern in _ROLES.items()) + ")$")
_OTHER_KINDS = {"hada_": "LoHa", "lokr_": "LoKr", "oft_": "OFT", ".on_input": "(IA)^3", ".a1.weight": "GLoRA"}
_EMBEDDING = re.compile(r"bundle_emb\.|emb_params$|clip_[lg]$|string_to_param")
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}
_LONGEST_KEY = 400


@dataclass(frozen=True)
class Pair:
    """One adapter of a file."""

    file: Path
    header: Header = field(repr=False)
    stem: str
    keys: dict[str, str]
    """Its tensors' names, by their role."""

    def shape(self, role: str) -> tuple[int, ...]:
        return tuple(self.header.shapes[self.keys[role]])

    def read(self, role: str) -> np.ndarray:
        key = self.keys[role]
        kind = self.header.dtypes[key]
        values = np.fromfile(self.file, _DTYPES[kind], math.prod(self.shape(role)), offset=self.header.starts[key])
        values = (values.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else values.astype(np.float32)
        if values.size != math.prod(self.shape(role)) or not np.isfinite(values).all():
            raise UserError(f"{self.file} is damaged: {key} is not all finite numbers. Use another file, or step.")
        return values.reshape(self.shape(role))


@dataclass(frozen=True)
class Stored:
    path: Path
    pairs: list[Pair]
    layout: str
    metadata: dict[str, str]
    configs: dict[Path, dict[str, Any]]
    """peft's settings for each file. Those from diffusers' metadata begin with their part's name."""
    notes: list[str]

    @property
    def is_half(self) -> bool:
        return all(pair.header.dtypes[pair.keys["up"]] == "F16" for pair in self.pairs)

    def alpha(self, pair: Pair, part: str, path: str) -> float:
        rank = pair.shape("down")[0]
        if "alpha" in pair.keys:
            return float(pair.read("alpha").item()) or float(rank)  # kohya reads 0 as the rank

        def setting(name: str) -> Any:
            return self.configs[pair.file].get(f"{part}.{name}", self.configs[pair.file].get(name))

        try:
            alpha = _for_path(setting("alpha_pattern") or {}, path, setting("lora_alpha"))
            found = float(rank if alpha is None else alpha) * (math.sqrt(rank) if setting("use_rslora") else 1)
        except (TypeError, ValueError, AttributeError, re.error):
            found = math.nan
        if not math.isfinite(found) or not found:
            raise UserError(f"The settings that come with {pair.file} give no usable lora_alpha. Download it again.")
        return found


def files_of(path: Path) -> list[Path]:
    """A file; or a folder as diffusers or peft writes it, which may have one subfolder for each part."""
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"There is no LoRA at {path}. Check its path: it is a .safetensors file on this machine.")
        return [path]
    for names in (["pytorch_lora_weights.safetensors"], [PEFT_WEIGHTS], [f"{part}/{PEFT_WEIGHTS}" for part in _PARTS]):
        if found := [path / name for name in names if (path / name).is_file()]:
            return found
    inside = "".join(f", such as {file}" for file in sorted(path.glob("*.safetensors"))[-1:])
    raise UserError(f"{path} is a folder, and no LoRA. Name a .safetensors file{inside}.")


def mark_of(path: Path) -> str:
    """The same for the same weights on any machine."""
    marks = [fingerprint(file) for file in files_of(path)]
    return marks[0] if len(marks) == 1 else digest(marks)


def read_stored(path: Path) -> Stored:
    """No matrix is read for this."""
    headers = {file: read_header(file) for file in files_of(path)}
    pairs = [pair for file, header in headers.items() for pair in _pairs(file, header)]
    layout = "kohya" if pairs[0].stem.startswith(("lora_", "lycoris_")) else "diffusers"
    layout = "peft" if "base_model.model." in pairs[0].stem else layout
    configs = {file: _config(file, header, layout) for file, header in headers.items()}
    notes = []
    if layout == "peft" and not all(configs.values()) and "alpha" not in pairs[0].keys:
        notes.append(f"{path.name} came without peft's {PEFT_CONFIG}, so its alpha is taken to be its rank.")
    if any(_EMBEDDING.match(key) for header in headers.values() for key in header.shapes):
        notes.append(f"{path.name} also holds embeddings of new words, which are not used.")
    return Stored(path, pairs, layout, next(iter(headers.values())).metadata, configs, notes)


def _pairs(file: Path, header: Header) -> list[Pair]:
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    others = []
    for key in header.shapes:
        found = _KEY.search(key) if len(key) <= _LONGEST_KEY else None
        if found and found.lastgroup:
            # diffusers' first layout has the alpha of to_q_lora.down.weight under to_q_lora.down.weight.alpha.
            stem = re.sub(r"[._]lora\.down\.weight$", "", key[: found.start()])
            by_stem[stem][found.lastgroup] = key
        elif not _EMBEDDING.match(key):
            others.append(key[:_LONGEST_KEY])
    if kind := next((kind for mark, kind in _OTHER_KINDS.items() if any(mark in key for key in others)), None):
        raise UserError(f"{file} is a {kind}, which nbtrain does not read. Use a LoRA, a LoCon or a DoRA.")
    if not any("down" in keys for keys in by_stem.values()) or len(others) > len(header.shapes) / 2:
        raise UserError(f"{file} is not a LoRA. If it is a whole model, give it as model.")
    if others:
        raise UserError(
            f"{file} also changes the model in ways that a LoRA does not, such as {others[0]}. Merge it into its base"
            " with the tool that made it, and give that as model."
        )
    part = f"{file.parent.name}." if file.name == PEFT_WEIGHTS and file.parent.name in _PARTS else ""
    return [_sound(Pair(file, header, part + stem, keys)) for stem, keys in by_stem.items() if keys.keys() != {"alpha"}]


def _sound(pair: Pair) -> Pair:
    if kind := next(
        (pair.header.dtypes[key] for key in pair.keys.values() if pair.header.dtypes[key] not in _DTYPES), None
    ):
        raise UserError(f"{pair.file} keeps {pair.stem} as {kind}. Use the LoRA's fp16, bf16 or fp32 version.")
    down, up = (pair.shape(role) if role in pair.keys else () for role in ("down", "up"))
    is_sound = len(down) in (2, 4) and up[1:] in ((down[0],), (down[0], 1, 1)) and 0 not in (*down, *up)
    if "mid" in pair.keys:
        is_sound = is_sound and down[2:] == (1, 1) and pair.shape("mid")[:-2] == (down[0], down[0])
    if not is_sound or ("alpha" in pair.keys and math.prod(pair.shape("alpha")) != 1):
        raise UserError(
            f"{pair.file} is damaged: {pair.stem} lacks a down and an up matrix that fit. Download it again."
        )
    return pair


def _config(file: Path, header: Header, layout: str) -> dict[str, Any]:
    beside = file.with_name(PEFT_CONFIG)
    is_beside = (layout == "peft" or file.name == PEFT_WEIGHTS) and beside.is_file()
    try:
        return dict(
            json.loads(
                decode_text(beside.read_bytes(), str(beside)) if is_beside else header.metadata.get(PEFT_METADATA, "{}")
            )
        )
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"The settings in {beside if is_beside else file} are damaged. Download it again.") from None


def _for_path(patterns: dict[str, Any], path: str, usual: Any) -> Any:
    """peft's patterns match the end of a path. Most are plain ends, which are quick to look up."""
    steps = f"text_model.{path}".split(".")
    for start in range(len(steps)):
        if (end := ".".join(steps[start:])) in patterns:
            return patterns[end]
    written = (pattern for pattern in patterns if not pattern.replace(".", "_").isidentifier())
    return next((patterns[pattern] for pattern in written if re.fullmatch(rf"(.*\.)?({pattern})", path)), usual)

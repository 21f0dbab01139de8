"""Read a LoRA's files, whatever model they are for: each adapter's tensors, and its alpha."""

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
from nbtrain.loras import lycoris
from nbtrain.models.header import Header, fingerprint, read_header

PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
PEFT_METADATA = "lora_adapter_metadata"
"""The metadata key under which diffusers stores peft's config."""

_PARTS = ("unet", "transformer", "text_encoder", "text_encoder_2")
# By a tensor's role in its adapter, how its name ends in each trainer's files.
_ROLE_SUFFIXES = {
    # ".lora_A.weight", ".lora_A.default.weight", ".lora_down.weight", "_lora.down.weight"
    "down": r"(?:\.lora_A(?:\.\w+)?|\.lora_down|[._]lora(?:_linear_layer)?\.down)\.weight",
    "up": r"(?:\.lora_B(?:\.\w+)?|\.lora_up|[._]lora(?:_linear_layer)?\.up)\.weight",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.alpha",
    # A DoRA's magnitude vector: ".dora_scale", ".lora_magnitude_vector.default.weight"
    "magnitude": r"\.dora_scale|\.lora_magnitude_vector(?:\.\w+){0,2}",
    **{role: rf"\.{role}" for roles in lycoris.ROLES.values() for role in roles},
}
# Any of those endings, in a group that is named after its role.
_ROLE_SUFFIX = re.compile("(?:" + "|".join(f"(?P<{role}>{end})" for role, end in _ROLE_SUFFIXES.items()) + ")$")
_OTHER_KINDS = {"oft_": "OFT", ".on_input": "(IA)^3", ".a1.weight": "GLoRA"}
_NUMPY_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}
_MAX_KEY_LENGTH = 400


@dataclass(frozen=True)
class StoredAdapter:
    """One layer's adapter in a file: a down and an up matrix, and perhaps an alpha and more."""

    file: Path
    header: Header = field(repr=False)
    stem: str
    """What its tensors' names have in common, which is the file's name for the layer."""
    keys: dict[str, str]
    """Its tensors' names, by role: "down", "up", "mid", "alpha" or "magnitude"."""

    @property
    def kind(self) -> str:
        """Return "lora", "lokr" or "loha"."""
        return lycoris.kind_of(self.keys)

    def shape(self, role: str) -> tuple[int, ...]:
        """Return the shape of the tensor with this role, without reading it."""
        return tuple(self.header.shapes[self.keys[role]])

    def read(self, role: str) -> np.ndarray:
        """Return the tensor with this role in fp32. Raise `UserError` if it is cut off or not finite."""
        key = self.keys[role]
        dtype = self.header.dtypes[key]
        count = math.prod(self.shape(role))
        # Without torch, safetensors cannot read BF16, which many LoRAs use: numpy has no such type.
        values = np.fromfile(self.file, _NUMPY_DTYPES[dtype], count, offset=self.header.starts[key])
        if dtype == "BF16":
            # A bfloat16 is the upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        values = values.astype(np.float32, copy=False)
        if values.size != count or not np.isfinite(values).all():
            raise UserError(
                f"{self.file} is damaged: {key} is not all finite numbers. Use another file, or step.",
                code="lora_not_finite",
            )
        return values.reshape(self.shape(role))


@dataclass(frozen=True)
class StoredLora:
    """A LoRA as its files describe it, before it is matched to a model."""

    path: Path
    adapters: list[StoredAdapter]
    layout: str
    metadata: dict[str, str]
    configs: dict[Path, dict[str, Any]]
    """peft's config for each file. In a config from diffusers' metadata, each key begins with its part's name."""
    notes: list[str]

    @property
    def is_half(self) -> bool:
        """Return whether the matrices are stored in fp16."""
        for adapter in self.adapters:
            matrices = [key for role, key in adapter.keys.items() if role not in ("alpha", "magnitude")]
            if any(adapter.header.dtypes[key] != "F16" for key in matrices):
                return False
        return True

    def alpha(self, adapter: StoredAdapter, part: str, path: str) -> float:
        """Return the alpha of the adapter for a layer: from its own tensor, or from peft's config, or else its rank."""
        rank = adapter.shape("down")[0]
        if "alpha" in adapter.keys:
            return float(adapter.read("alpha").item()) or float(rank)  # kohya reads 0 as the rank

        config = self.configs[adapter.file]

        def setting(name: str) -> Any:
            return config.get(f"{part}.{name}", config.get(name))

        try:
            stated = _match_peft_pattern(setting("alpha_pattern") or {}, path, default=setting("lora_alpha"))
            alpha = float(rank if stated is None else stated)
            if setting("use_rslora"):  # rsLoRA divides alpha by the root of the rank, and not by the rank
                alpha *= math.sqrt(rank)
        except (TypeError, ValueError, AttributeError, re.error):
            alpha = math.nan
        if not math.isfinite(alpha) or alpha == 0:
            raise UserError(f"The settings that come with {adapter.file} give no usable lora_alpha. Download it again.")
        return alpha


def files_of(path: Path) -> list[Path]:
    """Return a LoRA's weight files, given a file or a folder that diffusers or peft wrote."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(
            f"There is no LoRA at {path}. Check its path: it is a .safetensors file on this machine.",
            code="lora_not_found",
        )

    one_for_each_part = [f"{part}/{PEFT_WEIGHTS}" for part in _PARTS]
    for names in (["pytorch_lora_weights.safetensors"], [PEFT_WEIGHTS], one_for_each_part):
        files = [path / name for name in names if (path / name).is_file()]
        if files:
            return files
    advice = "Name a .safetensors file"
    inside = sorted(path.glob("*.safetensors"))
    if inside:
        advice += f", such as {inside[-1]}"
    raise UserError(f"{path} is a folder, and no LoRA. {advice}.", code="lora_is_a_folder")


def mark_of(path: Path) -> str:
    """Return a fingerprint of a LoRA's files, which is the same on every machine."""
    fingerprints = [fingerprint(file) for file in files_of(path)]
    if len(fingerprints) == 1:
        return fingerprints[0]
    return digest(fingerprints)


def read_stored(path: Path) -> StoredLora:
    """Read a LoRA's headers and configs, but none of its matrices. Raise `UserError` if it is not a usable LoRA."""
    files = files_of(path)
    headers = {file: read_header(file) for file in files}
    adapters = []
    for file, header in headers.items():
        adapters += _adapters_in(file, header)

    first = adapters[0]
    if "base_model.model." in first.stem:
        layout = "peft"
    elif first.stem.startswith(("lora_", "lycoris_")):
        layout = "kohya"
    else:
        layout = "diffusers"
    configs = {file: _read_peft_config(file, header, layout) for file, header in headers.items()}

    notes = []
    if layout == "peft" and not all(configs.values()) and "alpha" not in first.keys:
        notes.append(f"{path.name} came without peft's {PEFT_CONFIG}, so its alpha is taken to be its rank.")
    if any(_is_embedding(key) for header in headers.values() for key in header.shapes):
        notes.append(f"{path.name} also holds embeddings of new words, which are not used.")
    return StoredLora(path, adapters, layout, headers[files[0]].metadata, configs, notes)


def _adapters_in(file: Path, header: Header) -> list[StoredAdapter]:
    """Group a file's tensors into adapters. Raise `UserError` if it holds tensors of another kind."""
    keys_by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    unknown = []
    for key in header.shapes:
        suffix = _ROLE_SUFFIX.search(key) if len(key) <= _MAX_KEY_LENGTH else None
        if suffix and suffix.lastgroup:
            stem = key[: suffix.start()]
            # diffusers' first layout has the alpha of to_q_lora.down.weight under to_q_lora.down.weight.alpha.
            if stem.endswith((".lora.down.weight", "_lora.down.weight")):
                stem = stem[: -len("_lora.down.weight")]
            keys_by_stem[stem][suffix.lastgroup] = key
        elif not _is_embedding(key):
            unknown.append(key[:_MAX_KEY_LENGTH])

    for marker, kind in _OTHER_KINDS.items():
        if any(marker in key for key in unknown):
            raise UserError(
                f"{file} is a {kind}, which nbtrain does not read. Use a LoRA, a DoRA, a LoKr or a LoHa.",
                code="unsupported_adapter",
            )
    has_matrices = any("down" in keys or lycoris.kind_of(keys) != "lora" for keys in keys_by_stem.values())
    if not keys_by_stem and len(header.shapes) <= 2 and all(len(shape) == 2 for shape in header.shapes.values()):
        raise UserError(
            f"{file} is not a LoRA. If it is an embedding, sample its run, or add it to the sample of any run or LoRA"
            " with loras= or --lora.",
            code="not_a_lora",
        )
    if not has_matrices or len(unknown) > len(header.shapes) / 2:
        raise UserError(f"{file} is not a LoRA. If it is a whole model, give it as model.", code="not_a_lora")
    if unknown:
        raise UserError(
            f"{file} also changes the model in ways that a LoRA does not, such as {unknown[0]}. Merge it into its base"
            " with the tool that made it, and give that as model.",
            code="more_than_a_lora",
        )

    # In peft's layout, only the folder says which part a file adapts.
    prefix = ""
    if file.name == PEFT_WEIGHTS and file.parent.name in _PARTS:
        prefix = f"{file.parent.name}."
    adapters = []
    for stem, keys in keys_by_stem.items():
        if keys.keys() == {"alpha"}:
            continue
        adapter = StoredAdapter(file, header, prefix + stem, keys)
        for key in keys.values():
            if header.dtypes[key] not in _NUMPY_DTYPES:
                raise UserError(
                    f"{file} keeps {adapter.stem} as {header.dtypes[key]}. Use the LoRA's fp16, bf16 or fp32 version."
                )
        if adapter.kind != "lora" and "magnitude" in keys:
            raise UserError(
                f"{file} is a {lycoris.TITLES[adapter.kind]} with DoRA's magnitudes, which nbtrain does not read. Merge"
                " it into its base with the tool that made it, and give that as model.",
                code="unsupported_adapter",
            )
        if not _has_valid_shapes(adapter):
            raise UserError(
                f"{file} is damaged: {adapter.stem} lacks matrices that fit each other. Download it again.",
                code="damaged_lora",
            )
        adapters.append(adapter)
    return adapters


def _is_embedding(key: str) -> bool:
    """Return whether a tensor is a textual inversion embedding, which some trainers store with the LoRA."""
    return key.startswith(("bundle_emb.", "string_to_param")) or key in ("emb_params", "clip_l", "clip_g")


def _has_valid_shapes(adapter: StoredAdapter) -> bool:
    if "alpha" in adapter.keys and math.prod(adapter.shape("alpha")) != 1:
        return False
    if adapter.kind != "lora":
        try:
            return 0 not in lycoris.sizes(adapter)
        except (KeyError, ValueError):
            return False
    if "down" not in adapter.keys or "up" not in adapter.keys:
        return False
    down = adapter.shape("down")
    up = adapter.shape("up")
    if len(down) not in (2, 4) or 0 in down or 0 in up:
        return False
    rank = down[0]
    if up[1:] not in ((rank,), (rank, 1, 1)):
        return False
    if "mid" in adapter.keys:  # the middle matrix then holds the convolution's kernel
        return down[2:] == (1, 1) and adapter.shape("mid")[:-2] == (rank, rank)
    return True


def _read_peft_config(file: Path, header: Header, layout: str) -> dict[str, Any]:
    """Return the config that lies beside a peft file, or else the one in the file's metadata, or else {}."""
    beside = file.with_name(PEFT_CONFIG)
    is_beside = (layout == "peft" or file.name == PEFT_WEIGHTS) and beside.is_file()
    source = beside if is_beside else file
    try:
        if is_beside:
            return dict(json.loads(decode_text(beside.read_bytes(), str(beside))))
        return dict(json.loads(header.metadata.get(PEFT_METADATA, "{}")))
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"The settings in {source} are damaged. Download it again.") from None


def _match_peft_pattern(patterns: dict[str, Any], path: str, default: Any) -> Any:
    """Return the value of the pattern that matches the end of a layer's path, or `default` if none does."""
    # Most patterns are plain names, which are quick to look up. A text encoder's may begin with "text_model".
    steps = f"text_model.{path}".split(".")
    for start in range(len(steps)):
        ending = ".".join(steps[start:])
        if ending in patterns:
            return patterns[ending]
    # peft reads the others as regular expressions, such as "attn1.to_[qk]".
    for pattern in patterns:
        is_plain = pattern.replace(".", "_").isidentifier()
        if not is_plain and re.fullmatch(rf"(.*\.)?({pattern})", path):
            return patterns[pattern]
    return default

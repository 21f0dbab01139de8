"""Check from their headers that files hold a transformer or a text encoder, and tell of which family."""

from __future__ import annotations

import re

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.flow import FlowSpec
from nbtrain.core.families.spec import Config, Configs
from nbtrain.models.base import Base
from nbtrain.models.header import Header
from nbtrain.models.weight_names import TRANSFORMER_PREFIXES, WeightNames

# The start of a weight's name up to its block's number: "double_blocks" and "7" in "double_blocks.7.img_mlp.0.weight".
_BLOCK = re.compile(r"(\D+)\.(\d+)\.")


def recognise(header: Header, lender: Base | None) -> Base | None:
    """Return the model whose transformer is most like the file's, or None if none has half of its layers there.

    The candidates are the presets, or only the `lender` that `config_from` names.
    """
    candidates = [Base(spec.name, spec.configs) for spec in FAMILIES.values()]
    if lender:
        candidates = [lender, *candidates]
    names = _bare_names(header)
    best = None
    best_shares = (0.0, 0.5)
    for candidate in candidates:
        spec = candidate.spec
        if not isinstance(spec, FlowSpec):
            continue
        configs = candidate.configs | {"transformer": spec.config_for_file(candidate.configs["transformer"], names)}
        shares = _shares_found(header, spec, configs)
        if shares[1] > 0.5 and shares > best_shares:
            best = Base(spec.name, configs)
            best_shares = shares
    return best


def require_transformer(header: Header, label: str, base: Base) -> None:
    """Raise `UserError` unless a file holds the model's transformer: every layer in its shape, and no more."""
    spec = base.spec
    assert isinstance(spec, FlowSpec)
    names = WeightNames(spec, base.configs, spec.denoiser)
    found = []
    for path, shape in spec.layers(base.configs)[spec.denoiser].items():
        misfit = names.misfit(header, f"{path}.weight", shape)
        if misfit:
            raise _other_transformer(label, misfit, base)
        place = names.find(header, f"{path}.weight")
        assert place
        found.append(place.name)
    further_block = _further_block(header, found)
    if further_block:
        raise _other_transformer(label, f"has more blocks, such as {further_block}", base)
    for part, prefix in spec.parts_in_file.items():
        if not any(name.startswith(prefix) for name in _bare_names(header)):
            raise _other_transformer(label, f"lacks the {part}, whose weights begin with {prefix}", base)


def text_encoder_misfit(header: Header, base: Base, part: str) -> str | None:
    """Return, as words that follow a file's name, why it is not this text encoder of the model. None if it is."""
    spec = base.spec
    assert isinstance(spec, FlowSpec)
    config = base.configs[part]
    names = WeightNames(spec, base.configs, part)
    for name, shape in _telling_weights(config.get("text_config", config)).items():
        misfit = names.misfit(header, name, shape)
        if misfit:
            return misfit

    # Qwen3 and Qwen3-VL have the same shapes, but for the latter's vision tower, which GGUF keeps in another file.
    has_vision_tower = any("visual." in name for name in header.shapes)
    has_language_level = any("language_model." in name for name in header.shapes)
    is_vl = has_vision_tower or has_language_level or header.metadata.get("general.architecture") == "qwen3vl"
    if is_vl and "text_config" not in config:
        return "is a Qwen3-VL, and not a Qwen3"
    if not is_vl and "text_config" in config:
        return "is a Qwen3, and not a Qwen3-VL"
    if base.encoder_sees_sources and not has_vision_tower:
        return "lacks the vision tower, which an edit needs"
    return None


def _telling_weights(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the shape of a weight in each layer of a text encoder: T5, Qwen3 or CLIP."""
    if "d_model" in config:
        name = "encoder.block.{}.layer.1.DenseReluDense.wo.weight"
        return {name.format(index): (config["d_model"], config["d_ff"]) for index in range(config["num_layers"])}
    name = "encoder.layers.{}.mlp.fc2.weight"
    if "num_key_value_heads" in config:
        name = "layers.{}.mlp.down_proj.weight"
    shape = (config["hidden_size"], config["intermediate_size"])
    return {name.format(index): shape for index in range(config["num_hidden_layers"])}


def _shares_found(header: Header, spec: FlowSpec, configs: Configs) -> tuple[float, float]:
    """Return the share of the transformer's layers that the file has in their shapes, and in any shape."""
    names = WeightNames(spec, configs, spec.denoiser)
    layers = spec.layers(configs)[spec.denoiser]
    fitting = sum(names.misfit(header, f"{path}.weight", shape) is None for path, shape in layers.items())
    present = sum(names.find(header, f"{path}.weight") is not None for path in layers)
    return fitting / len(layers), present / len(layers)


def _bare_names(header: Header) -> list[str]:
    names = []
    for name in header.shapes:
        for prefix in TRANSFORMER_PREFIXES:
            name = name.removeprefix(prefix)
        names.append(name)
    return names


def _further_block(header: Header, known_names: list[str]) -> str | None:
    """Return a matrix of a block that is in one of the model's lists of blocks, but past its end."""
    known_blocks = {match.groups() for match in map(_BLOCK.match, known_names) if match}
    lists = {name for name, _ in known_blocks}
    for name, shape in header.shapes.items():
        block = _BLOCK.match(name)
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        if is_matrix and block and block[1] in lists and block.groups() not in known_blocks:
            return name
    return None


def _other_transformer(label: str, misfit: str, base: Base) -> UserError:
    return UserError(
        f"{label} is most like {base.spec.title}, but {misfit}. Use a file of {base.spec.title} itself, or set"
        " config_from to a diffusers folder of this file's shape.",
        code="other_transformer",
    )

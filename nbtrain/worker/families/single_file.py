"""Read and write single-file checkpoints, which use Stable Diffusion's original weight names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbtrain.core.errors import UserError
from nbtrain.core.families.renaming import Rules, renamed
from nbtrain.core.families.unet import unet_name
from nbtrain.models.base import Base
from nbtrain.models.header import read_header
from nbtrain.models.weight_names import VAE_PREFIXES
from nbtrain.worker.tensorfiles import read_tensor

# From transformers' names to OpenCLIP's: "encoder.layers.0.mlp.fc1" becomes "transformer.resblocks.0.mlp.c_fc".
_OPEN_CLIP: Rules = {
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"embeddings\.token_embedding": "token_embedding",
    r"final_layer_norm": "ln_final",
    r"encoder\.layers": "transformer.resblocks",
    r"layer_norm(\d)": r"ln_\1",
    r"mlp\.fc1": "mlp.c_fc",
    r"mlp\.fc2": "mlp.c_proj",
    r"self_attn\.[qkv]_proj\.": "attn.in_proj_",
    r"self_attn": "attn",
}


@dataclass(frozen=True)
class Place:
    """Where a diffusers weight is in a single file."""

    name: str
    third: int | None = None
    """Which third of the tensor it is, since OpenCLIP stacks q, k and v."""
    transposed: bool = False


def source(base: Base, part: str) -> Callable[[str, torch.Size], Tensor]:
    """Return a function that reads one of a part's weights from its file, given its diffusers name and shape."""
    file = base.path_of(part)
    header = read_header(file)

    def read(name: str, shape: torch.Size) -> Tensor:
        usual = place_of(base, part, name)
        # Some tools keep the text encoders under transformers' own names.
        others = [Place(usual.name.replace("text_model.", "")), Place(usual.name + ".weight")]
        if base.vae and part == "vae":
            others = _vae_places(name, base)
        place = next((one for one in [usual, *others] if one.name in header.shapes), None)
        if place is None:
            raise UserError(f"{file} lacks {usual.name}. Use a whole checkpoint of the {base.family} family.")
        tensor = read_tensor(file, header, place.name)
        if place.third is not None:
            tensor = tensor.chunk(3)[place.third].clone()
        if tensor.numel() != shape.numel():
            raise UserError(f"{file} is not the shape of {base.family} at {place.name}. Set family or config_from.")
        if place.transposed:
            tensor = tensor.T
        return tensor.reshape(shape).contiguous()

    return read


def original_tensors(module: Any, base: Base, part: str) -> Iterator[tuple[str, Tensor]]:
    """Yield a part's weights with the names and shapes that they have in a single file."""
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, weight in module.named_parameters():
        place = place_of(base, part, name)
        if place.third is not None:
            stacks.setdefault(place.name, {})[place.third] = weight
        elif "mid.attn_1" in place.name and weight.ndim == 2:
            yield place.name, weight[..., None, None]  # the original VAE's attention is made of convolutions
        elif place.transposed:
            yield place.name, weight.T
        else:
            yield place.name, weight
    for name, thirds in stacks.items():
        yield name, torch.cat([thirds[0], thirds[1], thirds[2]])


def place_of(base: Base, part: str, name: str) -> Place:
    """Return where a single file keeps the weight that diffusers calls `name`."""
    if part == "unet":
        return Place("model.diffusion_model." + unet_name(name, base.configs[part]))
    if part == "vae":
        return Place("first_stage_model." + base.spec.original_vae_name(name, base.configs))
    prefix = base.spec.text_prefixes[part]
    name = name.removeprefix("text_model.")
    if prefix.endswith("transformer."):
        return Place(f"{prefix}text_model.{name}")
    if name == "text_projection.weight":
        return Place(prefix + "text_projection", transposed=True)
    for third, letter in enumerate("qkv"):
        if f".{letter}_proj." in name:
            return Place(prefix + renamed(name, _OPEN_CLIP), third)
    return Place(prefix + renamed(name, _OPEN_CLIP))


def _vae_places(name: str, base: Base) -> list[Place]:
    """Return where a separate VAE file may keep a weight: under its original name, or diffusers' new or old one."""
    older = renamed(name, {r"to_q": "query", r"to_k": "key", r"to_v": "value", r"to_out\.0": "proj_attn"})
    original = base.spec.original_vae_name(name, base.configs)
    return [Place(prefix + one) for prefix in VAE_PREFIXES for one in (original, name, older)]

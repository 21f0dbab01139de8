"""LoRA files as other trainers write them. Nothing here uses nbtrain's own names or tables."""

import json
import re

import torch
from safetensors.torch import save_file

ATTENTION = r"attn\d?\.to_(q|k|v|out\.0)$|self_attn\.\w+_proj$"
CONVOLUTIONS = r"resnets\.\d\.conv[12]$|samplers\.0\.conv$"


def random_adapters(pipe, ranks, seed=0, size=0.15):
    """`ranks` has (rank, alpha) by a pattern for "part.path". Returns (down, up, alpha) by that name."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for part in ("unet", "transformer", "text_encoder", "text_encoder_2"):
        for path, layer in getattr(pipe, part).named_modules() if getattr(pipe, part, None) else []:
            name = f"{part}.{path.removeprefix('text_model.')}"
            shape = next((shape for pattern, shape in ranks.items() if re.search(pattern, name)), None)
            if shape and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                (rank, alpha), (rows, *inputs) = shape, layer.weight.shape
                down = torch.randn(rank, *inputs, generator=generator) * size
                up = torch.randn(rows, rank, *[1] * (len(inputs) - 1), generator=generator) * size
                found[name] = down, up, alpha
    return found


def merge_into(pipe, adapters, strength=1.0):
    """The truth: each change is added to its weight."""
    for name, (down, up, alpha) in adapters.items():
        part, _, path = name.partition(".")
        module = getattr(pipe, part)
        weight = getattr(module, "text_model", module).get_submodule(path).weight
        weight.data = weight.data + (up.flatten(1) @ down.flatten(1)).view(weight.shape) * (
            strength * alpha / len(down)
        )
    return pipe


def save_kohya(adapters, file, metadata=None, dtype=torch.float32):
    has_two = any(name.startswith("text_encoder_2") for name in adapters)
    prefixes = {"unet": "unet", "text_encoder": f"te{'1' * has_two}_text_model", "text_encoder_2": "te2_text_model"}
    tensors = {}
    for name, (down, up, alpha) in adapters.items():
        part, _, path = name.partition(".")
        key = f"lora_{prefixes[part]}_{path.replace('.', '_')}"
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(alpha)}
    save_file({key: tensor.to(dtype) for key, tensor in tensors.items()}, file, metadata)
    return file


def save_diffusers(adapters, file):
    """With the metadata that `save_lora_weights` writes."""
    tensors, config = {}, {}
    for part in {name.partition(".")[0] for name in adapters}:
        tensors |= _of_peft(adapters, part, part)
        config |= {f"{part}.{key}": value for key, value in _config(adapters, part).items()}
    save_file(tensors, file, {"lora_adapter_metadata": json.dumps(config)})
    return file


def save_first_diffusers(adapters, file):
    """As `save_attn_procs` wrote them before peft. It has no alpha."""
    tensors = {}
    for name, (down, up, alpha) in adapters.items():
        key = re.sub(r"\.(to_\w+)(\.0)?$", r".processor.\1_lora", name.removeprefix("unet."))
        tensors |= {f"{key}.down.weight": down, f"{key}.up.weight": up * alpha / len(down)}
    save_file(tensors, file)
    return file


def save_peft(adapters, folder):
    for part in {name.partition(".")[0] for name in adapters}:
        (folder / part).mkdir(parents=True)
        save_file(_of_peft(adapters, part, "base_model.model"), folder / part / "adapter_model.safetensors")
        (folder / part / "adapter_config.json").write_text(json.dumps(_config(adapters, part)))
    return folder


def _own(adapters, part):
    return {name.partition(".")[2]: one for name, one in adapters.items() if name.partition(".")[0] == part}


def _of_peft(adapters, part, prefix):
    return {
        f"{prefix}.{path}.lora_{matrix}.weight": tensor
        for path, one in _own(adapters, part).items()
        for matrix, tensor in zip("AB", one, strict=False)
    }


def _config(adapters, part):
    own = _own(adapters, part)
    down, _, alpha = next(iter(own.values()))
    return {
        "r": len(down),
        "lora_alpha": alpha,
        "target_modules": list(own),
        "rank_pattern": {path: len(one[0]) for path, one in own.items() if len(one[0]) != len(down)},
        "alpha_pattern": {path: one[2] for path, one in own.items() if one[2] != alpha},
    }

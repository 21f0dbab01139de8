"""Write a model's weights as ComfyUI's users have them: in one file, and perhaps quantised."""

import json
import math
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

FORMS = ("bf16", "fp8", "old fp8", "fp8 in metadata", "int8", "convrot", "nvfp4", "nf4", "Q8_0", "Q4_0")
ERRORS = {"bf16": 0.02, "int8": 0.03, "convrot": 0.03, "Q8_0": 0.03, "nf4": 0.3, "Q4_0": 0.3, "nvfp4": 0.3}
"""The largest relative error of a tiny model's prediction. fp8's is 0.1."""
_GROUP = 16
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def weights_in(folder):
    """Return all tensors of a diffusers component."""
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def write(weights, file, form, prefix=""):
    """Write the weights in that form, and return the file and the weights that it stands for."""
    if form in ("Q8_0", "Q4_0"):
        return _write_gguf(weights, file.with_suffix(".gguf"), form, prefix)
    stored = {}
    meant = {}
    marks = {}
    for name, weight in weights.items():
        layer = prefix + name.removesuffix(".weight")
        meant[name] = stored[prefix + name] = weight
        if form == "bf16":
            stored[prefix + name] = weight.bfloat16()
            meant[name] = weight.bfloat16().float()
        elif _is_quantised(name, weight, 64 if form == "nf4" else _GROUP):
            tensors, meant[name], mark = _QUANTISERS[form](weight)
            stored |= {f"{layer}.{key}": tensor for key, tensor in tensors.items()}
            if form == "fp8 in metadata":
                marks[layer] = mark
            elif mark:
                stored[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(mark).encode()), dtype=torch.uint8)
    metadata = {}
    if marks:
        metadata["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": marks})
    if form == "old fp8":
        stored[f"{prefix}scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, file, metadata)
    return file, meant


def nf4_folder(folder, target, parts):
    """Copy a diffusers folder, with these parts as bitsandbytes saves them."""
    shutil.copytree(folder, target)
    for part in parts:
        [file] = (target / part).glob("*.safetensors")
        write(weights_in(folder / part), file, "nf4")
        config = json.loads((target / part / "config.json").read_text())
        config["quantization_config"] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        (target / part / "config.json").write_text(json.dumps(config))
    return target


def _is_quantised(name, weight, block):
    is_matrix = weight.ndim == 2 and name.endswith(".weight")
    if block == 64:
        return is_matrix and weight.numel() % block == 0 and "embed_tokens" not in name and "shared" not in name
    return is_matrix and weight.shape[1] % block == 0


def _fp8(weight, scale_name="weight_scale"):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": values, scale_name: scale}, values.float() * scale, {"format": "float8_e4m3fn"}


def _old_fp8(weight):
    tensors, meant, _ = _fp8(weight, "scale_weight")
    return tensors | {"scale_input": torch.tensor(3.0)}, meant, None


def _int8(weight):
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
    values = (weight / scale).round().to(torch.int8)
    return {"weight": values, "weight_scale": scale}, values * scale, {"format": "int8_tensorwise"}


def _convrot(weight):
    four = torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]])
    rotation = torch.block_diag(*[torch.kron(four, four) / 4] * (weight.shape[1] // _GROUP))
    tensors, rotated, mark = _int8(weight @ rotation)
    return tensors, rotated @ rotation, mark | {"convrot": True, "convrot_groupsize": _GROUP}


def _nvfp4(weight):
    rows, columns = weight.shape
    blocks = weight.view(rows, -1, 16)
    outer = weight.abs().max() / 448 / 6
    inner = (blocks.abs().amax(2) / 6 / outer).clamp(min=0.01).to(torch.float8_e4m3fn)
    scales = (inner.float() * outer)[..., None]
    sizes = ((blocks / scales).abs()[..., None] - _FP4).abs().argmin(-1)
    codes = (sizes + 8 * (blocks < 0)).view(rows, -1).to(torch.uint8)
    across = math.ceil(inner.shape[1] / 4)
    tiles = torch.zeros(math.ceil(rows / 128) * 128, across * 4)
    for row in range(rows):
        for block in range(columns // 16):
            tile = row // 128 * across + block // 4
            tiles.view(-1)[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = inner[row, block].float()
    tensors = {
        "weight": codes[:, ::2] << 4 | codes[:, 1::2],
        "weight_scale": tiles.to(torch.float8_e4m3fn),
        "weight_scale_2": outer,
    }
    return tensors, (_FP4[sizes] * blocks.sign() * scales).view(rows, columns), {"format": "nvfp4"}


def _nf4(weight):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight, quant_type="nf4", blocksize=64, compress_statistics=True)
    tensors = {f"weight.{key}": tensor.clone() for key, tensor in state.as_dict(packed=True).items()}
    return tensors | {"weight": packed}, dequantize_4bit(packed, state).view(weight.shape), None


_QUANTISERS = {
    "fp8": _fp8,
    "fp8 in metadata": _fp8,
    "old fp8": _old_fp8,
    "int8": _int8,
    "convrot": _convrot,
    "nvfp4": _nvfp4,
    "nf4": _nf4,
}


def _write_gguf(weights, file, form, prefix, architecture="flux"):
    import gguf

    kind = gguf.GGMLQuantizationType[form]
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_array("tokenizer.ggml.tokens", ["a", "b"])
    meant = dict(weights)
    for name, weight in weights.items():
        if _is_quantised(name, weight, 32):
            blocks = gguf.quantize(weight.numpy(), kind)
            writer.add_tensor(prefix + name, blocks, raw_dtype=kind)
            meant[name] = torch.from_numpy(np.array(gguf.dequantize(blocks, kind)))
        else:
            writer.add_tensor(prefix + name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file, meant


def llama_cpp_file(weights, file, architecture):
    """Write a Qwen3 or a T5 under llama.cpp's names."""
    import gguf

    kinds = {"qwen3": gguf.MODEL_ARCH.QWEN3, "qwen3vl": gguf.MODEL_ARCH.QWEN3, "t5encoder": gguf.MODEL_ARCH.T5ENCODER}
    names = gguf.get_tensor_name_map(kinds[architecture], 40)
    renamed = {}
    for name, weight in weights.items():
        name = name.replace("model.language_model.", "model.").replace("language_model.", "model.")
        if new_name := names.get_name(name, try_suffixes=[".weight"]):
            renamed[new_name] = weight
    return _write_gguf(renamed, file, "Q8_0", "", architecture)[0]

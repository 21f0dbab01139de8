"""Measure how far products in int8 move a LoRA's gradient, on real pretrained transformers, and time one layer.

No text-to-image transformer is small enough to fetch here, so the models are an image encoder and a language model.
Their layers are quantised as in a ConvRot file, and run through nbtrain's own.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForImageTextToText, AutoTokenizer

from nbtrain.models.base import LoraShape
from nbtrain.worker.adapters import lora
from nbtrain.worker.adapters.weights import trainable
from nbtrain.worker.encoding import to_pixels
from nbtrain.worker.families.packed import EightBit, hadamard_signs
from nbtrain.worker.families.storage import PackedLinear
from nbtrain.worker.training.agreement import relative_error

IMAGE_MODEL = "facebook/dinov2-small"
LANGUAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP = 64  # their widths are no multiple of the usual 256
Loss = Callable[[], Tensor]


def quantised(layer: nn.Linear, dtype: torch.dtype = torch.float32, group: int = GROUP) -> PackedLinear:
    """Return the layer as a ConvRot file would store it."""
    signs = hadamard_signs(group)
    rotated = (layer.weight.reshape(-1, group) @ signs.float() / group**0.5).view(layer.weight.shape)
    scales = rotated.abs().amax(1, keepdim=True) / 127
    weight = EightBit((rotated / scales).round().to(torch.int8), scales, signs)
    return PackedLinear(layer, dtype, False, weight)


def gradient(model: nn.Module, loss: Loss) -> Tensor:
    """Return the gradient of a new LoRA on the model's attention layers."""
    lora.LoraSwitch(model, torch.float32).switch_on()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss(), list(trainable(model).values()))])


def report(name: str, model: Any, loss: Loss) -> None:
    """Print what storing the blocks in int8 does to the gradient, and what multiplying in int8 adds to that."""
    model.requires_grad_(False).eval()
    attention = [path for path in lora.layers_of(model) if "attn" in path or "attention" in path]
    lora.attach(model, dict.fromkeys(attention, LoraShape(rank=16, alpha=16)))
    lora.initialise(trainable(model), 0)
    exact = gradient(model, loss)

    layers = {}
    for path, layer in model.named_modules():
        if type(layer) is nn.Linear and "lora_" not in path:
            layers[path] = quantised(layer)
    for path, layer in layers.items():
        model.set_submodule(path, layer)
    stored = gradient(model, loss)
    for layer in layers.values():
        layer.in_int8 = True
    error = relative_error(gradient(model, loss), stored)
    print(f"{name}: int8 weights move the gradient by {relative_error(stored, exact):.1%}, products by {error:.1%}")


def time_a_layer(device: str, dtype: torch.dtype) -> None:
    """Print the time of both passes through a layer of Z-Image's size, for one picture."""
    layer = quantised(nn.Linear(3840, 10240, bias=False).requires_grad_(False), dtype, group=256).to(device)
    inputs = torch.randn(1024, 3840, device=device, dtype=dtype, requires_grad=True)
    for layer.in_int8 in (False, True):
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            torch.autograd.grad(layer(inputs).sum(), inputs)[0].sum().item()
            seconds.append(time.perf_counter() - began)
        print(f"{device}, {dtype}, in_int8 = {layer.in_int8}: {min(seconds):.3g} s")


def main() -> None:
    """Print the errors on one photo and on the start of one text, and the times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)

    encoder = AutoModel.from_pretrained(IMAGE_MODEL)
    pixels = 2 * to_pixels(ImageOps.fit(Image.open(options.photo).convert("RGB"), (224, 224)))
    target = torch.randn(1, 257, 384)
    report(IMAGE_MODEL, encoder, lambda: functional.mse_loss(encoder(pixels).last_hidden_state, target))

    whole = AutoModelForImageTextToText.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32).requires_grad_(False)
    text = options.text.read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text, return_tensors="pt").input_ids[:, :256]

    def next_token_loss() -> Tensor:
        logits = whole.lm_head(whole.model.text_model(tokens).last_hidden_state)
        return functional.cross_entropy(logits[0, :-1], tokens[0, 1:])

    report(LANGUAGE_MODEL, whole.model.text_model, next_token_loss)
    if torch.cuda.is_available():
        time_a_layer("cuda", torch.float16)
    else:
        time_a_layer("cpu", torch.bfloat16)


if __name__ == "__main__":
    main()

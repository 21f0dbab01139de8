"""From a picture to its latents."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nbtrain.core.errors import UserError
from nbtrain.worker.context import Context
from nbtrain.worker.families.values import Tensors


def to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous() / 127.5 - 1


def encoded(context: Context, vae: Any, pixels: Tensor, name: str) -> Tensors:
    """The latents' mean and deviation. A VAE that overflows stays in fp32 from then on."""
    mean, deviation = context.family.encode_images(vae, pixels.to(context.device))
    if (mean + deviation).isfinite().all():
        return {"mean": mean, "deviation": deviation}
    if vae.dtype == torch.float32:
        raise UserError(
            f"The model's VAE gives values that are not finite, even in fp32. {name} is fine; use another model."
        )
    context.say("This model's VAE overflows in half precision, so it runs in fp32.")
    return encoded(context, vae.float(), pixels, name)

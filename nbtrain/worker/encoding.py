"""Encode an image into latents with the VAE."""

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
    """Convert an RGB image to a batch of one, with values from -1 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous() / 127.5 - 1


def encode_pixels(context: Context, vae: Any, pixels: Tensor, name: str) -> Tensors:
    """Return the latents' `mean` and `deviation`. A VAE that overflows is converted to fp32 and stays so.

    `name` is what an error message calls the image.
    """
    mean, deviation = context.family.encode_images(vae, pixels.to(context.device))
    if (mean + deviation).isfinite().all():
        return {"mean": mean, "deviation": deviation}
    if vae.dtype == torch.float32:
        raise UserError(
            f"The model's VAE gives values that are not finite, even in fp32. {name} is not at fault. Download the"
            " model again, or use another."
        )
    context.notify("This model's VAE overflows in half precision, so it runs in fp32.", code="vae_in_fp32")
    return encode_pixels(context, vae.float(), pixels, name)

"""Run Qwen-Image's video VAE on still images, without the two thirds of its work that would be on zeros."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageCausalConv3d
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor
from torch.nn import functional

from nbtrain.worker.families.flow import FlowTransformer


class QwenVaeTransformer(FlowTransformer):
    """The base class of families with Qwen-Image's VAE.

    Without tiling it calls the encoder and decoder directly, because the VAE's own methods would keep every layer's
    input for a next frame.
    """

    decoder_options: ClassVar[Mapping[str, Any]] = {}

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Encode pixels as one frame, and normalise the latents by channel."""
        _use_2d_convolutions(vae)
        frames = pixels.to(vae.dtype)[:, :, None]
        is_tiled = vae.use_tiling and max(pixels.shape[2:]) > vae.tile_sample_min_height
        moments = vae.tiled_encode(frames) if is_tiled else vae.quant_conv(vae.encoder(frames))
        posterior = DiagonalGaussianDistribution(moments[:, :, 0])
        (mean, std) = _statistics(vae, pixels)
        return (posterior.mean.float() - mean) / std, posterior.std.float() / std

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Undo the normalisation, and decode one frame."""
        _use_2d_convolutions(vae)
        mean, std = _statistics(vae, latents)
        frames = (latents * std + mean).to(vae.dtype)[:, :, None]
        is_tiled = vae.use_tiling and max(latents.shape[2:]) * self.base.pixels_per_latent > vae.tile_sample_min_height
        if is_tiled:
            return vae.tiled_decode(frames).sample[:, :, 0]
        return vae.decoder(vae.post_quant_conv(frames), **self.decoder_options)[:, :, 0]

    def set_tile(self, vae: Any, pixels: int) -> Any:
        """Make the VAE work in tiles that overlap by about a quarter, or on whole images for 0, and return it."""
        unit = self.base.pixels_per_latent
        side = pixels // unit * unit
        stride = side * 3 // (4 * unit) * unit
        vae.enable_tiling(side, side, stride, stride)
        vae.use_tiling = pixels > 0
        return vae


class _StillConvolution(QwenImageCausalConv3d):
    """A causal 3D convolution on a first frame, where only the last slice of its kernel meets any data."""

    def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
        padding = self._padding[2], self._padding[0]
        return functional.conv2d(x[:, :, 0], self.weight[:, :, -1], self.bias, self.stride[1:], padding)[:, :, None]


def _use_2d_convolutions(vae: Any) -> None:
    for layer in vae.modules():
        if isinstance(layer, QwenImageCausalConv3d):
            layer.__class__ = _StillConvolution


def _statistics(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std]).to(like.device)[..., None, None]
    return mean, std

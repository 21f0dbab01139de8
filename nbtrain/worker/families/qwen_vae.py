"""Qwen-Image's VAE, which is made for video. On a single frame, two thirds of its work would be on zeros."""

from __future__ import annotations

from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageCausalConv3d
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor
from torch.nn import functional

from nbtrain.worker.families.flow import FlowTransformer


class QwenVaeTransformer(FlowTransformer):
    """Untiled, it calls the encoder and decoder itself: the VAE would keep every layer's input for a next frame."""

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vae, frames = _for_stills(vae), pixels.to(vae.dtype)[:, :, None]
        is_tiled = vae.use_tiling and max(pixels.shape[2:]) > vae.tile_sample_min_height
        moments = vae.tiled_encode(frames) if is_tiled else vae.quant_conv(vae.encoder(frames))
        posterior, (centre, spread) = DiagonalGaussianDistribution(moments[:, :, 0]), _statistics(vae, pixels)
        return (posterior.mean.float() - centre) / spread, posterior.std.float() / spread

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        vae, (centre, spread) = _for_stills(vae), _statistics(vae, latents)
        frames = (latents * spread + centre).to(vae.dtype)[:, :, None]
        is_tiled = vae.use_tiling and max(latents.shape[2:]) * self.base.pixels_per_latent > vae.tile_sample_min_height
        return (vae.tiled_decode(frames).sample if is_tiled else vae.decoder(vae.post_quant_conv(frames)))[:, :, 0]

    def set_tile(self, vae: Any, pixels: int) -> Any:
        stride = pixels * 3 // 32 * 8
        vae.enable_tiling(pixels, pixels, stride, stride)
        vae.use_tiling = pixels > 0
        return vae


class _StillConvolution(QwenImageCausalConv3d):
    def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
        padding = self._padding[2], self._padding[0]
        return functional.conv2d(x[:, :, 0], self.weight[:, :, -1], self.bias, self.stride[1:], padding)[:, :, None]


def _for_stills(vae: Any) -> Any:
    for layer in vae.modules():
        if isinstance(layer, QwenImageCausalConv3d):
            layer.__class__ = _StillConvolution
    return vae


def _statistics(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    centre, spread = torch.tensor([vae.config.latents_mean, vae.config.latents_std]).to(like.device)[..., None, None]
    return centre, spread

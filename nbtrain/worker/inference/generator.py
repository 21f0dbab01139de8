"""Generate images from conditioning and seeds. Class images, previews and samples all come from here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from nbtrain.core.errors import Fp16OverflowError
from nbtrain.core.prompt_weights import Text
from nbtrain.tasks import Stopped
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.devices import DTYPES, HOST, moved_to
from nbtrain.worker.encoding import encode_pixels, to_pixels
from nbtrain.worker.families import loading
from nbtrain.worker.families.values import Conditioning, SamplingSettings, Start, Tensors


@dataclass(frozen=True)
class Generated:
    """One generated image, or a placeholder with the reason for it."""

    image: Image.Image
    fault: str | None = None
    """Why `image` is only a placeholder."""
    hidden: Image.Image | None = None
    """The picture that the safety checker hid, which is only ever measured."""

    def notes(self, prompt: str, seed: int, sampler: SamplingSettings) -> dict[str, object]:
        """Return the metadata for the image's PNG file."""
        notes = {"prompt": prompt, "seed": seed, **asdict(sampler), "fault": self.fault}
        return {name: value for name, value in notes.items() if value is not None}


FLAGGED = "hidden by the safety checker"
NOT_FINITE = "not finite"


class ImageGenerator:
    """Run the sampler, the VAE and the safety checker. The last two are on the device only while they work."""

    def __init__(self, context: Context, tile: int) -> None:
        self.context = context
        self.tile = tile

    def negative(self, text_of: Callable[[Text], Tensors], prompt: Text | None = None) -> Tensors | None:
        """Return the negative prompt's conditioning, or None for a model with distilled guidance."""
        family = self.context.family
        if not family.base.takes_negative_prompt:
            return None
        if prompt:
            return text_of(prompt)
        return family.unconditional(text_of(""))

    @torch.no_grad()
    def generate(
        self,
        denoiser: nn.Module,
        text: Tensors,
        negative: Tensors | None,
        seeds: Sequence[int],
        sampler: SamplingSettings,
        sources: Sequence[Tensor] = (),
        picture: Tensors | None = None,
    ) -> list[Generated]:
        """Generate one image for each seed.

        `sources` are the latents of images for a model that edits. `picture` is an encoded image to add noise to.
        """
        family = self.context.family
        device = self.context.device
        dtype = self.context.dtype
        sides = (sampler.height, sampler.width)

        def for_each_seed(one: Tensors) -> Tensors:
            return {name: value.to(device, dtype).expand(len(seeds), *value.shape[1:]) for name, value in one.items()}

        geometry = torch.tensor([[*sides, 0.0, 0.0, *sides]] * len(seeds)).to(device)
        conditioning = Conditioning(for_each_seed(text), geometry)
        if sources:
            first, *others = (source.to(device).expand(len(seeds), -1, -1, -1) for source in sources)
            conditioning = replace(conditioning, source=first, references=tuple(others))
        if negative:
            conditioning = replace(conditioning, negative=for_each_seed(negative))
        with denoiser.register_forward_pre_hook(self._raise_if_stopped):
            latents = family.sample(denoiser, self._start(seeds, sampler, picture), conditioning, sampler)
        if self.context.may_overflow and not latents.isfinite().all():
            raise Fp16OverflowError
        with torch.autocast(device.type, enabled=False):  # the VAE has a precision of its own
            images = [self._decode(one[None]) for one in latents]
            faults = self._screen(images)
        results = []
        for image, fault in zip(images, faults, strict=True):
            if image and not fault:
                results.append(Generated(image))
            else:
                results.append(Generated(_placeholder((sampler.width, sampler.height), fault), fault, image))
        return results

    @torch.no_grad()
    def encode(self, source: Image.Image) -> Tensors:
        """Return the `mean` and the `deviation` of an image's latents."""
        with moved_to(self.context.family.set_tile(self._encoder, self.tile), self.context.device) as vae:
            return encode_pixels(self.context, vae, to_pixels(source), "The source")

    def _start(self, seeds: Sequence[int], sampler: SamplingSettings, picture: Tensors | None) -> Start:
        """Draw each seed's random numbers on the CPU, in the order in which diffusers' pipelines draw them."""
        shape = self.context.family.base.latent_shape(sampler.width, sampler.height)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def draw() -> Tensor:
            return torch.stack([torch.randn(shape, generator=one) for one in generators]).to(self.context.device)

        latents = None
        if picture:
            latents = picture["mean"] + picture["deviation"] * draw()
        return Start(draw(), generators, latents)

    def _raise_if_stopped(self, *_: object) -> None:
        # Several processes have to stop at the same point, so they finish their pictures first.
        if self.context.processes.size == 1 and self.context.channel.stop_requested():
            raise Stopped

    @functools.cached_property
    def _vae(self) -> Any:
        return self._vae_without("encoder")

    @functools.cached_property
    def _encoder(self) -> Any:
        return self._vae_without("decoder")

    def _vae_without(self, half: str) -> Any:
        with meter.uncounted():
            vae = self.context.family.load("vae", DTYPES[self.context.setup.vae_precision], HOST)
        setattr(vae, half, nn.Identity())
        return vae

    def _decode(self, latents: Tensor) -> Image.Image | None:
        """Decode one image, or return None if it is not finite. A VAE that overflows is converted to fp32."""
        if not latents.isfinite().all():
            return None
        with moved_to(self.context.family.set_tile(self._vae, self.tile), self.context.device) as vae:
            pixels = self.context.family.decode(vae, latents)[0].float()
        if pixels.isfinite().all():
            return Image.fromarray(((pixels + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy())
        if self._vae.dtype == torch.float32:
            return None
        with meter.uncounted():
            self._vae.float()
        return self._decode(latents)

    @functools.cached_property
    def _checker(self) -> tuple[Any, Any]:
        from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
        from transformers import CLIPImageProcessorPil

        base = self.context.family.base
        assert base.folder
        with meter.uncounted():
            checker = loading.from_folder(
                StableDiffusionSafetyChecker, base, "safety_checker", self.context.dtype, HOST
            )
        return CLIPImageProcessorPil.from_pretrained(base.folder / "feature_extractor"), checker

    def _screen(self, images: list[Image.Image | None]) -> list[str | None]:
        """Return, for each image, why it cannot be shown, or None if it can."""
        if not (self.context.job.safety_checker and self.context.family.base.has_safety_checker):
            return [None if image else NOT_FINITE for image in images]
        prepare, checker = self._checker

        def is_flagged(image: Image.Image) -> bool:
            pixels = prepare(image, return_tensors="pt").pixel_values.to(self.context.device, self.context.dtype)
            return bool(checker(clip_input=pixels, images=pixels)[1][0])

        faults: list[str | None] = []
        with moved_to(checker, self.context.device):
            for image in images:
                if image is None:
                    faults.append(NOT_FINITE)
                elif is_flagged(image):
                    faults.append(FLAGGED)
                else:
                    faults.append(None)
        return faults


def _placeholder(size: tuple[int, int], fault: str | None) -> Image.Image:
    image = Image.new("RGB", size, (200, 200, 200))
    text = (fault or "").replace(" ", "\n")
    ImageDraw.Draw(image).multiline_text(
        (size[0] / 2, size[1] / 2), text, "black", anchor="mm", font_size=max(8, size[0] // 16)
    )
    return image

"""The smallest trustworthy files of each preset's parts, from its makers, Comfy-Org or diffusers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Packing:
    """How a file keeps its matrices: the format's name, and the mean bits of a weight once it is loaded."""

    name: str = "16-bit"
    bits: float = 16.0

    @property
    def is_quantised(self) -> bool:
        """Return whether any matrix is kept in fewer than 16 bits."""
        return self.bits < 16


@dataclass(frozen=True)
class SmallFile:
    """A file or a folder of a Hub repo. Its size and packing serve a plan, until the Hub has been asked."""

    repo: str
    path: str
    gigabytes: float
    packing: Packing = Packing()


INT8 = Packing("int8", 8.1)
FP8 = Packing("fp8", 8.5)
MIXED_FP8 = Packing("fp8", 10.7)  # some of its layers are in 16 bits, and some in 4
NF4 = Packing("NF4", 4.5)

_Z_IMAGE = "Comfy-Org/z_image_turbo"
_KREA2 = "Comfy-Org/Krea-2"
_QWEN_IMAGE = "Comfy-Org/Qwen-Image-2.1"
_FLUX1 = "diffusers/FLUX.1-dev-bnb-4bit"
_QWEN3_4B = SmallFile(_Z_IMAGE, "split_files/text_encoders/qwen_3_4b_fp8_mixed.safetensors", 5.63, MIXED_FP8)
_QWEN3_VL_4B = SmallFile(_KREA2, "text_encoders/qwen3vl_4b_int8_convrot.safetensors", 4.86, INT8)

# A VAE is small, so it always comes from the maker's own repo.
SMALL_FILES: dict[str, dict[str, SmallFile]] = {
    "flux1": {
        "transformer": SmallFile(_FLUX1, "transformer", 6.7, NF4),
        "text_encoder_2": SmallFile(_FLUX1, "text_encoder_2", 6.33, Packing("NF4", 7.0)),
    },
    "flux2-klein": {
        "transformer": SmallFile(
            "black-forest-labs/FLUX.2-klein-base-4b-fp8", "flux-2-klein-base-4b-fp8.safetensors", 4.09, FP8
        ),
        "text_encoder": _QWEN3_4B,
    },
    "flux2-klein-9b": {
        "transformer": SmallFile(
            "black-forest-labs/FLUX.2-klein-base-9b-fp8", "flux-2-klein-base-9b-fp8.safetensors", 9.6, FP8
        ),
        "text_encoder": SmallFile(
            "Comfy-Org/flux2-klein-9B",
            "split_files/text_encoders/qwen_3_8b_fp8mixed.safetensors",
            8.66,
            Packing("fp8", 8.0),
        ),
    },
    "flux3-klein": {
        "transformer": SmallFile(
            "black-forest-labs/flux-3-image-klein-comfy",
            "diffusion_models/flux3-image-klein-base-int8-convrot.safetensors",
            5.81,
            Packing("int8", 8.4),
        ),
        "text_encoder": _QWEN3_VL_4B,
    },
    "z-image": {
        "transformer": SmallFile(
            "Comfy-Org/z_image", "split_files/diffusion_models/z_image_int8_convrot.safetensors", 6.2, INT8
        ),
        "text_encoder": _QWEN3_4B,
    },
    "z-image-turbo": {
        "transformer": SmallFile(
            _Z_IMAGE, "split_files/diffusion_models/z_image_turbo_int8_convrot.safetensors", 6.2, INT8
        ),
        "text_encoder": _QWEN3_4B,
    },
    "krea2": {
        "transformer": SmallFile(
            _KREA2, "diffusion_models/krea2_raw_int8_convrot.safetensors", 13.49, Packing("int8", 8.4)
        ),
        "text_encoder": _QWEN3_VL_4B,
    },
    "krea2-turbo": {
        "transformer": SmallFile(
            _KREA2, "diffusion_models/krea2_turbo_int8_convrot.safetensors", 13.49, Packing("int8", 8.4)
        ),
        "text_encoder": _QWEN3_VL_4B,
    },
    "qwen-image-2.1": {
        "transformer": SmallFile(
            _QWEN_IMAGE, "diffusion_models/qwen_image_2.1_int8_convrot.safetensors", 7.26, Packing("int8", 8.2)
        ),
        "text_encoder": SmallFile(
            _QWEN_IMAGE, "text_encoders/qwen3vl_8b_int8_convrot.safetensors", 9.35, Packing("int8", 8.6)
        ),
    },
}
"""By preset, and then by part."""
IN_FP32 = ("Tongyi-MAI/Z-Image-Turbo",)
"""The makers' repos whose transformer takes four bytes a weight."""

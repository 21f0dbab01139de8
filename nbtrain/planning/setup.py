"""`Setup`: how the worker is to run a job, with nothing left on `auto`."""

from __future__ import annotations

from dataclasses import dataclass, replace

OFFLOAD_CHUNK = 1 / 32
"""The share of an offloaded optimizer's state that is on the device at one time."""
ATTENTION_SLICE = 2**24
"""The most attention scores that exist at one time, where attention is computed in slices."""


@dataclass(frozen=True)
class Setup:
    """The device, precisions and memory savings that the worker uses. The planner chooses them."""

    resolution: int
    device: str = "cpu"
    processes: int = 1
    precision: str = "fp32"
    mixed_fp16: bool = False
    """With fp16: only the denoiser's products and attention are in it, and all between them is in fp32."""
    vae_precision: str = "fp32"
    text_precision: str = "fp32"
    quantize: str = "none"
    text_from_disk: bool = False
    """A large text encoder reads each layer from its file when it runs."""
    text_ram_gib: float = 0.0
    """How much of such an encoder stays in host RAM between the prompts of samples."""
    attention: str = "sdpa"
    sliced_attention: bool = False
    """For a device on which torch would keep every attention score."""
    compile: bool = False
    memory_limit: float | None = None
    """GiB; enforced if set."""
    optimizer: str = "adamw"
    trains_adapter: bool = False
    """Its few gradients are then always gathered before an update, whatever the optimizer."""
    gradient_checkpointing: float = 0.0
    """The share of blocks, counted from the input."""
    micro_batch: int = 1
    offload_optimizer: bool = False
    offload_ema: bool = False
    shard_optimizer: bool = False
    sample_batch: int = 1
    """Class images or samples that are denoised together. They are always decoded one by one."""
    encode_tile: int = 0
    decode_tile: int = 0
    preview_tile: int = 0
    """The side of a VAE tile in pixels; 0 for the whole picture."""

    @property
    def mode(self) -> str:
        """Return how the denoiser computes: in a precision such as "bf16", or "mixed"."""
        return "mixed" if self.mixed_fp16 else self.precision

    def in_mode(self, mode: str) -> Setup:
        """Return a copy that computes in `mode`."""
        if mode == "mixed":
            return replace(self, precision="fp16", mixed_fp16=True)
        return replace(self, precision=mode, mixed_fp16=False)

    @property
    def updates_in_backward(self) -> bool:
        """Return whether each weight is updated as its gradient arrives, once for every picture."""
        return self.optimizer == "adafactor" and not self.trains_adapter

    @property
    def needs_bitsandbytes(self) -> bool:
        """Return whether the setup uses an 8-bit optimizer or a quantised base."""
        return "8bit" in self.optimizer or self.quantize == "nf4"

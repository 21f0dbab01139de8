"""`Setup`: how the worker is to run a job, with nothing left on `auto`."""

from __future__ import annotations

from dataclasses import dataclass

OFFLOAD_CHUNK = 1 / 32
"""The share of an offloaded optimizer's state that is on the device at one time."""


@dataclass(frozen=True)
class Setup:
    resolution: int
    device: str = "cpu"
    processes: int = 1
    precision: str = "fp32"
    vae_precision: str = "fp32"
    text_precision: str = "fp32"
    quantize: str = "none"
    text_from_disk: bool = False
    """A large text encoder reads each layer from its file when it runs."""
    attention: str = "sdpa"
    compile: bool = False
    memory_limit: float | None = None
    """GiB; enforced if set."""
    optimizer: str = "adamw"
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
    def needs_bitsandbytes(self) -> bool:
        return "8bit" in self.optimizer or self.quantize != "none"

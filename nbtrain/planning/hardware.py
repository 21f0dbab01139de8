"""What this machine or a named card has to offer, found without starting CUDA in this process."""

from __future__ import annotations

import math
import os
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from nbtrain.core import hosts
from nbtrain.core.errors import UserError
from nbtrain.core.files import GIB
from nbtrain.planning import nvidia
from nbtrain.planning.disks import Disk
from nbtrain.settings.validation import did_you_mean

PAGING = "Paged optimizer state"
"""An entry in `Hardware.broken`: 8-bit optimizer state works, but cannot be paged."""
PLAIN_FP16 = "plain fp16"
"""An entry in `Hardware.broken`: the model needs the mixed mode. The entry "fp16" means that even that failed."""
NO_GPU_ADVICE = "On Colab, choose Runtime > Change runtime type > T4 GPU. Elsewhere, check that `nvidia-smi` runs."

# What a card's name can do without, as in "NVIDIA GEFORCE RTX 3060".
_BRAND_AND_SPACES = re.compile(r"NVIDIA|GEFORCE|TESLA|[\s_]")
# A size such as "12", "7.5GB" or "16GIB".
_SIZE = re.compile(r"(\d+\.?\d*)(GI?B?)?")


@dataclass(frozen=True)
class Hardware:
    """The device, RAM and disks that a plan is made for: this machine's, or those of a named card."""

    name: str
    device: str
    free_gib: float
    """The free memory of one card, before the worker's CUDA context. Without a card, it is the free RAM."""
    capability: float = 0.0
    tflops: float = 0.1
    """What a training step achieves, for estimates of time."""
    count: int = 1
    ram_gib: float = 32.0
    disks: tuple[Disk, ...] = ()
    spills_to_ram: bool = False
    broken: frozenset[str] = frozenset()
    """Optional packages and features that are missing, or failed the start-up check."""
    is_this_machine: bool = False
    """Otherwise it stands for a fresh runtime, on which nbtrain has yet to be installed."""
    downloaded_gib: float = 0.0
    """How much of the job's model is there already."""

    @property
    def disk_gib(self) -> float:
        """Return the free space on the fullest of the disks that the job uses."""
        return min((disk.free_gib for disk in self.disks), default=math.inf)


T4 = Hardware("T4", "cuda", 14.56, 7.5, 7.5, count=8, ram_gib=12.0)
CARDS = {
    card.name: card
    for card in (
        T4,
        Hardware("P100", "cuda", 15.8, 6.0, 4, count=8),
        Hardware("V100", "cuda", 15.7, 7.0, 22, count=8),
        Hardware("L4", "cuda", 22.0, 8.9, 20, count=8),
        Hardware("A10G", "cuda", 22.0, 8.6, 25, count=8),
        Hardware("L40S", "cuda", 44.3, 8.9, 60, count=8),
        Hardware("A100", "cuda", 39.4, 8.0, 70, count=8, ram_gib=80.0),
        Hardware("H100", "cuda", 79.0, 9.0, 140, count=8, ram_gib=80.0),
        Hardware("RTX3060", "cuda", 11.6, 8.6, 12, count=8),
        Hardware("RTX3090", "cuda", 23.5, 8.6, 32, count=8),
        Hardware("RTX4090", "cuda", 23.5, 8.9, 65, count=8),
    )
}


def named(gpu: str | float) -> Hardware:
    """Return the card with this name, or for a size in GiB, a card like the T4. Anything else raises `UserError`."""
    text = _BRAND_AND_SPACES.sub("", str(gpu).upper())
    for name in (text, f"RTX{text}"):
        if name in CARDS:
            return CARDS[name]
    size = _SIZE.fullmatch(text)
    if size and 0 < float(size[1]) < 1000:
        return replace(T4, name=f"{float(size[1]):g} GiB card", free_gib=float(size[1]))
    hint = did_you_mean(text, map(str.lower, CARDS))
    raise UserError(
        f'There is no card called "{gpu}" in the list.{hint} Give a size in GiB, or one of {", ".join(CARDS)}.'
    )


def probe(device: str = "auto", processes: int = 1) -> Hardware:
    """Return this machine's best device, or the kind that `device` asks for. Raises `UserError` if it has none such.

    With several `processes`, the result describes the weakest of the cards that they will use.
    """
    ram = available_ram_gib()
    cards = []
    if device in ("auto", "cuda"):
        cards = nvidia_cards()
    if cards:
        weakest = min(cards[:processes], key=lambda card: (card.capability, card.free_gib))
        free = min(card.free_gib for card in cards[:processes])
        return replace(weakest, free_gib=free, count=len(cards), ram_gib=ram, spills_to_ram=hosts.has_windows_driver())
    if device in ("auto", "mps") and has_apple_gpu():
        # macOS frees memory on demand, and lets Metal use about three quarters of it.
        total = psutil.virtual_memory().total / GIB
        return Hardware("Apple GPU", "mps", 0.75 * total, tflops=2, ram_gib=total, broken=frozenset({"bitsandbytes"}))
    if device not in ("auto", "cpu"):
        raise UserError(f'device is "{device}", but no such GPU was found. {NO_GPU_ADVICE}')
    return Hardware("CPU", "cpu", ram, count=64, ram_gib=ram)


def has_apple_gpu() -> bool:
    """Return whether this is a Mac with Apple silicon."""
    return platform.system() == "Darwin" and platform.machine() == "arm64"


def available_ram_gib() -> float:
    """Return the free RAM, up to the limit of the container that this process runs in."""
    available = psutil.virtual_memory().available
    limit_file = Path("/sys/fs/cgroup/memory.max")
    if os.access(limit_file, os.R_OK):
        limit = limit_file.read_text().strip()
        if limit.isdigit():  # it is "max" if there is none
            available = min(available, int(limit))
    return float(available) / GIB


def nvidia_cards() -> list[Hardware]:
    """Return the cards that CUDA will see, in its order."""
    return [_card(reading) for reading in nvidia.visible()]


def forget_readings() -> None:
    """Clear the cached readings of the cards, so that the next probe sees their free memory anew."""
    nvidia.forget()


def _card(reading: nvidia.Reading) -> Hardware:
    name = reading.name.upper().replace(" ", "")
    tflops = 7.5 if reading.capability < 8 else 25.0
    for known_name, card in CARDS.items():
        if re.search(rf"{known_name}(?!\d)", name):  # an L40 is not an L4
            tflops = card.tflops
            break
    # Cards that share the host's memory report none of their own.
    free = reading.free_gib
    if free is None:
        free = available_ram_gib()
    return Hardware(reading.name, "cuda", free, reading.capability, tflops * reading.compute_share)

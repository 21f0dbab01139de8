"""Ask nvidia-smi about the cards, which starts no CUDA in this process."""

from __future__ import annotations

import csv
import functools
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass, replace

_QUERY = ("--query-gpu=index,uuid,name,memory.free,compute_cap", "--format=csv,noheader,nounits")
# A line of `nvidia-smi -L` such as "GPU 0: NVIDIA A100 (UUID: GPU-5d5b...)".
_LISTED_CARD = re.compile(r"GPU (\d+):")
# A line below that, such as "  MIG 1g.5gb Device 0: (UUID: MIG-c6d4...)".
_LISTED_SLICE = re.compile(r"\s+MIG (\S*?(\d+)g\.(\d+)gb\S*)\s+Device\s+\d+: \(UUID: (\S+)\)")
_SLICES_IN_A_CARD = 7
_USABLE_SHARE_OF_A_SLICE = 0.92  # only its name gives its size, and that is rounded up


@dataclass(frozen=True)
class Reading:
    """A card, or a MIG slice of one, which has its card's index."""

    index: str
    uuid: str
    name: str
    free_gib: float | None
    capability: float
    compute_share: float = 1.0


def visible() -> list[Reading]:
    """Return the cards, or the one MIG slice, that CUDA will see, in its order."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    cards, slices = _read(program, int(time.monotonic() // 2))
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is not None:
        devices = [*cards, *slices]
        cards = []
        for name in map(str.strip, wanted.split(",")):
            if name:
                cards += [device for device in devices if _is_called(device, name)]
    # A card that is split is used only through a slice, and a process gets one slice.
    for card in cards:
        if card in slices:
            return [card]
        for mig_slice in slices:
            if mig_slice.index == card.index:
                return [mig_slice]
    return cards


def forget() -> None:
    """Clear the cached answer of nvidia-smi."""
    _read.cache_clear()


def _is_called(reading: Reading, name: str) -> bool:
    if name.isdigit():
        return name == reading.index and not reading.uuid.startswith("MIG-")
    return reading.uuid.startswith(name)


@functools.lru_cache(maxsize=1)
def _read(program: str, moment: int) -> tuple[list[Reading], list[Reading]]:
    """Return the cards and their MIG slices. They are cached until `moment` changes, since a form asks very often."""
    cards = {}
    for row in csv.reader(_ask(program, *_QUERY), skipinitialspace=True):
        if len(row) == 5:
            index, uuid, name, free_mib, capability = row
            free_gib = None
            if free_mib.isdigit():
                free_gib = int(free_mib) / 1024
            cards[index] = Reading(index, uuid, name, free_gib, float(capability))
    if not any(card.capability >= 8 for card in cards.values()):  # older cards have no MIG
        return list(cards.values()), []

    slices = []
    card = None
    for line in _ask(program, "-L"):
        card_line = _LISTED_CARD.match(line)
        slice_line = _LISTED_SLICE.match(line)
        if card_line:
            card = cards.get(card_line[1])
        elif card and slice_line:
            profile, units, size, uuid = slice_line.groups()
            mig_slice = replace(
                card,
                uuid=uuid,
                name=f"{card.name} MIG {profile}",
                free_gib=int(size) * _USABLE_SHARE_OF_A_SLICE,
                compute_share=int(units) / _SLICES_IN_A_CARD,
            )
            slices.append(mig_slice)
    return list(cards.values()), slices


def _ask(program: str, *arguments: str) -> list[str]:
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()

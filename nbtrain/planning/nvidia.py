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
_LISTED_CARD = re.compile(r"GPU (\d+):")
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
    """What CUDA will see, in its order."""
    program = shutil.which("nvidia-smi")
    cards, slices = _read(program, int(time.monotonic() // 2)) if program else ([], [])
    if (wanted := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in wanted.split(",") if name.strip()]
        cards = [one for name in names for one in (*cards, *slices) if _is_called(one, name)]
    # A card that is split is used only through a slice, and a process gets one slice.
    for card in cards:
        if inside := [card] if card in slices else [one for one in slices if one.index == card.index]:
            return inside[:1]
    return cards


def forget() -> None:
    _read.cache_clear()


def _is_called(reading: Reading, name: str) -> bool:
    if name.isdigit():
        return name == reading.index and not reading.uuid.startswith("MIG-")
    return reading.uuid.startswith(name)


@functools.lru_cache(maxsize=1)
def _read(program: str, moment: int) -> tuple[list[Reading], list[Reading]]:
    """The cards and their slices. Kept for a moment, since a form asks at every change."""
    rows = [row for row in csv.reader(_ask(program, *_QUERY), skipinitialspace=True) if len(row) == 5]
    cards = {
        index: Reading(index, uuid, name, int(free) / 1024 if free.isdigit() else None, float(capability))
        for index, uuid, name, free, capability in rows
    }
    slices, card = [], None
    for line in _ask(program, "-L") if any(one.capability >= 8 for one in cards.values()) else []:
        if listed := _LISTED_CARD.match(line):
            card = cards.get(listed[1])
        elif card and (listed := _LISTED_SLICE.match(line)):
            profile, units, size, uuid = listed.groups()
            free, share = int(size) * _USABLE_SHARE_OF_A_SLICE, int(units) / _SLICES_IN_A_CARD
            slices.append(
                replace(card, uuid=uuid, name=f"{card.name} MIG {profile}", free_gib=free, compute_share=share)
            )
    return list(cards.values()), slices


def _ask(program: str, *arguments: str) -> list[str]:
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()

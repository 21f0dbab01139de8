"""Find what is wrong with one photo by itself. The limits were chosen on real photos; docs/measurements.md says how."""

from __future__ import annotations

import numpy as np

from nbtrain.auditing.measures import Measures
from nbtrain.core.findings import Findings
from nbtrain.data.reading import SMALL_SUBJECT

LEAST_SHARPNESS = 1.55
LEAST_HIGHLIGHTS = 105
MOST_BLOWN_SHARE = 0.17
MOST_BLOCKINESS = 1.4
LEAST_SUBJECT_SHARE = 0.095
_LEAST_LAYOUT = 0.5  # it has a length of 1 unless the thumbnail is flat


def check_quality(name: str, measures: Measures, findings: Findings) -> None:
    """Add a finding for a blank picture, bad exposure, blur and heavy compression."""
    if np.linalg.norm(measures.layout) < _LEAST_LAYOUT:
        findings.warn("blank", name, "is one flat colour, so there is nothing to learn from it. Remove it")
        return
    if measures.highlights < LEAST_HIGHLIGHTS:
        findings.warn("too_dark", name, "is too dark, and the LoRA would learn the gloom. Brighten it, or remove it")
    elif measures.sharpness < LEAST_SHARPNESS:  # a dark photo has too few grey levels to tell
        findings.warn("blurry", name, "is blurry, and the LoRA would learn the blur. Use a sharper one, or remove it")
    if measures.blown_share > MOST_BLOWN_SHARE:
        message = f"is overexposed: {measures.blown_share:.0%} of its subject is pure white. Use another, or remove it"
        findings.warn("too_bright", name, message)
    if measures.blockiness > MOST_BLOCKINESS:
        message = "is heavily compressed, and the LoRA would learn the blocks. Use the original, or remove it"
        findings.warn("compressed", name, message)


def check_framing(name: str, measures: Measures, findings: Findings) -> None:
    """Add a finding if the subject is too small to learn from."""
    if measures.subject_share < LEAST_SUBJECT_SHARE:
        message = f"its subject fills only {measures.subject_share:.0%} of the frame. Crop it closer, or remove it"
        findings.warn(SMALL_SUBJECT, name, message)

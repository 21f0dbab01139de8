"""Bring a run's record from format 2 to format 3. The values are that release's, and must never change."""

from __future__ import annotations

from typing import Any

_SAMPLED_WITH_DPM = ("sd15", "sd21", "sdxl")


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the record with what the run did for each setting that format 2 lacks."""
    what_it_did = {
        "caption_tokens": 75,  # a run that began in format 1 may have no value
        "prior_every": 1,
        "kohya_folders": True,
        "timestep_shift": "scheduler",
        "sampler": "dpm++" if stored["base"]["family"] in _SAMPLED_WITH_DPM else "euler",
    }
    job = what_it_did | stored["job"]
    job.pop("reading", None)
    given = [name for name in stored["given"] if name != "reading"]
    return stored | {"format": 3, "job": job, "given": given}

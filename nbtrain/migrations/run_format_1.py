"""Bring a record of format 1 up to date. The tables are that release's, and must never change."""

from __future__ import annotations

from typing import Any

from nbtrain.core.files import digest
from nbtrain.core.secrets import without_tokens
from nbtrain.settings.defaults import is_practice

_PLAIN: dict[str, Any] = {
    **dict.fromkeys(["prior_teacher", "flip", "dora", "train_text_encoder", "ema", "compile"], False),
    **dict.fromkeys(["generate_class_images", "buckets", "safety_checker"], True),
    **dict.fromkeys(["prior_weight", "class_guided_share", "repeats", "max_grad_norm"], 1),
    **dict.fromkeys(["batch_size", "gradient_accumulation"], 1),
    **dict.fromkeys(["caption_dropout", "noise_offset", "seed"], 0),
    **{"method": "lora", "targets": "attention", "quantize": "none", "lr_schedule": "constant", "split": "train"},
    **{"rank": 4, "guidance": 7.5, "sample_steps": 20, "ema_decay": 0.9999, "weight_decay": 0.01, "preview_every": 100},
}
_NAMES = ("learning_rate", "steps", "num_class_images", "checkpoint_every", "checkpoint_minutes")
_BY_METHOD = {"lora": (1e-4, 500, 100, 100, 4), "full": (5e-6, 400, 200, 0, 15)}
_FLUX = {"rank": 16, "sample_steps": 28, "num_class_images": 24}
_BY_FAMILY = {"flux2-klein": _FLUX | {"guidance": 4.0}, "flux1": _FLUX | {"guidance": 3.5}}
_PRACTICE = {"rank": 8, "steps": 400, "num_class_images": 64, "guidance": 3.0, "sample_steps": 12}
_DECIDE_THE_WEIGHTS = (
    *("prompt", "class_prompt", "method", "rank", "alpha", "targets", "dora", "train_text_encoder", "ema", "seed"),
    *("batch_size", "gradient_accumulation", "buckets", "flip", "quantize", "num_class_images", "prior_teacher"),
    *("prior_weight", "caption_dropout", "ema_decay", "learning_rate", "text_encoder_learning_rate", "lr_schedule"),
    *("warmup_steps", "weight_decay", "max_grad_norm", "min_snr_gamma", "noise_offset"),
)


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored whatever was typed, and had no lineage. Two copies with the same settings count as one leg."""
    job, photos = without_tokens(stored["job"]), digest(list(stored["photos"].values()))
    settings = [job[name] for name in _DECIDE_THE_WEIGHTS]
    leg = digest(stored["id"], settings, photos, stored["base"]["identity"], stored["resolution"])[:12]
    return stored | {
        "format": 2,
        "job": job,
        "given": stored["given"] if "given" in stored else _given(job, stored["base"]["family"]),
        "lineage": [{"id": leg, "adopted": []}],
        "photos_mark": photos,
    }


def _given(job: dict[str, Any], family: str) -> list[str]:
    """The settings of a recorded job that are not what it would have had by default."""
    usual = _PLAIN | dict(zip(_NAMES, _BY_METHOD[job["method"]], strict=True)) | _BY_FAMILY.get(family, {})
    if job["class_prompt"]:
        usual["steps"] = 800
    if is_practice(job["model"]):
        usual |= _PRACTICE | {"learning_rate": {"lora": 3e-3, "full": 2e-4}[job["method"]]}
    if job["prior_teacher"]:
        usual["num_class_images"] = 16
    if job["optimizer"] == "prodigy":
        usual["learning_rate"] = 1.0
    usual["alpha"] = job["rank"]
    return sorted(
        name
        for name, value in job.items()
        if (value != usual[name] if name in usual else value not in (None, "auto", [], {}))
    )

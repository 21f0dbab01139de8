"""Settings that cannot go together, and settings that a job's method has no use for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nbtrain.settings.methods import METHODS
from nbtrain.settings.objectives.catalog import objective_for
from nbtrain.settings.objectives.pairs import degradations

Conflict = tuple[str, str]
"""The setting to change, and a message."""

LENGTHS = ("steps", "epochs", "minutes")
"""The settings that say how long to train."""
ONLY_FOR_A_LORA = ("recipe", "rank", "alpha", "targets", "conv_rank", "conv_alpha", "dora", "adapter", "lokr_factor")


def unused_settings(method: str) -> tuple[str, ...]:
    """Return the settings that this method ignores."""
    if METHODS[method].has_frozen_base and METHODS[method].adapts_layers:
        return ()
    return ONLY_FOR_A_LORA


def conflicts(job: Mapping[str, Any], given: set[str]) -> Iterator[Conflict]:
    """Yield a (setting, message) pair for each conflict among a job's values. `given` names those that were set."""
    yield from _of_objective(job)
    if job["class_images"] and not job["class_prompt"]:
        yield "class_images", 'class_images needs a class_prompt that describes them, such as "a photo of dog"'
    if job["class_prompt"] and job["class_prompt"] == job["prompt"]:
        yield "class_prompt", 'class_prompt equals prompt. Put a trigger word in prompt only: "a photo of sks dog"'
    lengths = [name for name in LENGTHS if name in given and job[name]]
    if len(lengths) > 1:
        yield lengths[0], f"{lengths[0]} and {lengths[1]} both say how long to train. Give only one"
    if job["crop_to_subject"] and (job["masks"] or "").lower() == "off":
        yield (
            "crop_to_subject",
            'crop_to_subject needs masks. Set masks = "auto", with mask_background = 1 to only crop',
        )
    if METHODS[job["method"]].has_frozen_base:
        yield from _of_an_adapter(job)
    else:
        yield from _of_a_full_fine_tune(job)
    if not job["num_class_images"] and not job["prior_teacher"]:
        yield (
            "num_class_images",
            "num_class_images: 0 needs prior_teacher = true. For no prior, leave class_prompt out",
        )
    yield from _of_the_optimizer(job)


def _of_an_adapter(job: Mapping[str, Any]) -> Iterator[Conflict]:
    if job["dora"] and job["adapter"] != "lora":
        yield "dora", 'dora needs adapter = "lora". Leave one of them out'
    if job["lokr_factor"] == 0:
        yield "lokr_factor", "lokr_factor is -1, or a number from 1 up. 4 to 16 are usual"
    if job["embedding_start"] and not job["embedding_vectors"]:
        yield "embedding_start", "embedding_start needs embedding_vectors, the number of vectors to learn"
    if METHODS[job["method"]].adapts_layers:
        return
    if not job["embedding_vectors"]:
        yield "embedding_vectors", 'method = "embedding" needs at least one vector. Leave embedding_vectors out'
    for name in ("class_prompt", "train_text_encoder", "init_lora"):
        if job[name]:
            yield name, f'{name} is not for method = "embedding", which changes only the trigger word. Leave it out'


def _of_a_full_fine_tune(job: Mapping[str, Any]) -> Iterator[Conflict]:
    if job["embedding_vectors"]:
        yield "embedding_vectors", 'embedding_vectors needs method = "embedding" or "lora"'
    if job["init_lora"]:
        yield "init_lora", 'init_lora needs method = "lora". To go on from a full model, give its folder as model'
    if job["quantize"] not in ("auto", "none"):
        yield "quantize", 'quantize needs method = "lora": quantised weights cannot be trained'
    if job["prior_teacher"]:
        yield "prior_teacher", 'prior_teacher needs method = "lora": a full fine-tune keeps no frozen base'
    if job["optimizer"] == "muon":
        yield "optimizer", 'muon is for method = "lora". Leave optimizer out for a full fine-tune'


def _of_the_optimizer(job: Mapping[str, Any]) -> Iterator[Conflict]:
    is_offloaded = job["offload_optimizer"] is True
    is_one_at_a_time = job["micro_batch"] in ("auto", 1) and job["processes"] in ("auto", 1)
    is_whole = not METHODS[job["method"]].has_frozen_base
    if job["optimizer"] == "adafactor" and is_whole and (is_offloaded or not is_one_at_a_time):
        yield (
            "optimizer",
            "adafactor learns from one picture at a time, on one card, and has no state to offload. Leave"
            " micro_batch, processes and offload_optimizer out",
        )
    if job["optimizer"] == "prodigy":
        if not METHODS[job["method"]].has_small_state or is_offloaded or job["shard_optimizer"] is True:
            yield "optimizer", 'prodigy is for method = "lora", with its state neither offloaded nor sharded'
        if job["text_encoder_learning_rate"]:
            yield "optimizer", "prodigy finds one rate for everything. Leave text_encoder_learning_rate out"


def _of_objective(job: Mapping[str, Any]) -> Iterator[Conflict]:
    if degradations(job) and not job["degrade"]:
        name = f"degrade_{degradations(job)[0]}"
        yield name, f"{name} needs degrade, the factor by which sources are smaller. degrade = 1 keeps their size"
    yield from objective_for(job).conflicts(job)

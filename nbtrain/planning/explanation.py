"""A plan in words: its reasons, its verdict and its table."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtrain.core import hosts
from nbtrain.core.files import GIB
from nbtrain.core.text import as_html, counted
from nbtrain.loras.lycoris import TITLES
from nbtrain.models.base import Base, HubLocation, Link
from nbtrain.planning.disks import Need
from nbtrain.planning.hardware import T4
from nbtrain.planning.times import VISIT_MINUTES, Wait

if TYPE_CHECKING:
    from nbtrain.planning.plan import Plan

_WHY = {
    "fp16": "with loss scaling: the card has no bf16",
    "mixed": "mixed: the model needs fp32's range between its products",
    "bf16": "the card supports it",
    "fp32": "half precision gains nothing here",
    "adamw": "exact, with 32-bit state",
    "adamw8bit": "a quarter of the state",
    "paged_adamw8bit": "8-bit state that makes way when memory is short",
    "prodigy": "it finds its own learning rate",
    "muon": "it learns in fewer steps, with half of AdamW's state",
    "adafactor": "updates each weight during the backward pass, which changes what is learned",
}
_QUANTISED = "keeps the frozen base in 4 bits, which changes the result a little"
_ONLY_TO_FIT = ("offload_optimizer", "offload_ema", "shard_optimizer", "vae_tiling")


def reasons(plan: Plan) -> dict[str, str]:
    """Return the reason for each of the plan's choices, by setting."""
    setup = plan.setup
    why = {"precision": _WHY[setup.mode], "optimizer": _WHY[setup.optimizer]}
    blocks = plan.estimate.blocks
    recomputed = round(setup.gradient_checkpointing * blocks)
    if recomputed:
        why["gradient_checkpointing"] = f"{recomputed} of {blocks} blocks, to fit"
    else:
        why["gradient_checkpointing"] = "faster without"
    passes = math.ceil(plan.estimate.images / setup.micro_batch)
    if passes == 1:
        why["micro_batch"] = "1 pass for each update"
    else:
        why["micro_batch"] = f"{passes} passes for each update"
    for name in _ONLY_TO_FIT:
        if plan.settings[name]:
            why[name] = "to fit"
    for name in why:
        if getattr(plan.job, name) != "auto":
            why[name] = "set in the job"

    # The user should hear of these even where the job pins the setting.
    if "fp16" in plan.hardware.broken and setup.precision == "fp32":
        why["precision"] = "the model overflowed in fp16"
    elif setup.mixed_fp16:
        why["precision"] = _WHY["mixed"]
    if setup.updates_in_backward:
        why["optimizer"] = _WHY["adafactor"]
        why["micro_batch"] = "adafactor learns from one picture at a time"
    packing = plan.estimate.base.packing_of(plan.estimate.base.spec.denoiser)
    if setup.quantize == "nf4":
        why["quantize"] = _QUANTISED
        if plan.job.quantize == "auto" and plan.planner.base.packing_of("transformer").name != "NF4":
            why["quantize"] = f"to fit; it {_QUANTISED}"
    elif setup.quantize == "stored":
        why["quantize"] = f"the frozen base stays in {packing.name}, as its file has it"
    return why


def files(base: Base) -> dict[str, str]:
    """Return, by part, the file or repo that a transformer's weights come from. Other models have one source."""
    if not base.spec.streamed_parts:
        return {}
    places = {}
    for part in base.spec.weighted_parts:
        if part in base.parts:
            place = _place(base.parts[part].source, base.parts[part].path)
        elif base.is_in_single_file(part):
            place = _place(base.hub or base.link, base.single_file)
        else:
            place = _place(base.lender or base.hub, base.folder)
        if base.packing_of(part).is_quantised:
            place += f" ({base.packing_of(part).name})"
        places[part] = place
    maker = base.lender or base.hub
    if maker and base.spec.is_gated and maker.repo in base.spec.own_repos:
        places["licence"] = f"{maker.repo} is gated: accept its licence at https://huggingface.co/{maker.repo}"
    return places


def _place(source: HubLocation | Link | None, path: Path | None) -> str:
    if isinstance(source, HubLocation):
        return "/".join(filter(None, [source.repo, source.file]))
    if source:
        return source.name
    return str(path)


def duration(plan: Plan) -> tuple[str, str]:
    """Return the expected time in words, and a remark that says whether it is measured."""
    minutes = max(1, round(plan.minutes))
    time = f"about {minutes} min"
    if minutes >= 120:
        time = f"about {minutes / 60:.1f} h"
    if plan.timed_seconds:
        return time, f"at a measured {plan.timed_seconds:.2g} s a step"
    return time, "an estimate until the first steps are timed"


def visit_warning(plan: Plan) -> str:
    """Return a warning if the job is planned for free Colab's card and may outlast one visit, or else ""."""
    is_free_card = T4.name in plan.hardware.name and (hosts.on_colab() or not plan.hardware.is_this_machine)
    if not is_free_card or plan.minutes - plan.times[Wait.INSTALL] <= VISIT_MINUTES:
        return ""
    time, _ = duration(plan)
    return (
        f"At {time}, this job may not fit into one visit to free Colab, which can end at any time. Run All continues"
        f" it on the next visit. To end sooner, give it {VISIT_MINUTES} minutes or fewer, or choose the fast recipe."
    )


def advice(plan: Plan) -> str:
    """Return a message that says whether the job fits and, if it does not, what to change."""
    if plan.fits:
        return f"It fits on the {plan.hardware.name}."
    problem = f"This job does not fit on the {plan.hardware.name}: {plan.shortage}."
    if not plan.nearest:
        return f"{problem} Free some room, or take a smaller model."
    sentences = [problem, f"The nearest job that fits has {as_settings(plan.nearest)}."]
    if "quantize" in plan.nearest:
        sentences.append(f"NF4 {_QUANTISED}.")
    if plan.nearest.get("optimizer") == "adafactor":
        sentences.append(f"Adafactor {_WHY['adafactor']}.")
    return " ".join(sentences)


def as_settings(changes: dict[str, Any]) -> str:
    """Return settings as they are typed in a job file, with commas between them."""
    return ", ".join(f"{name} = {_toml(value)}" for name, value in changes.items())


def times(plan: Plan) -> str:
    """Return the minutes of each part of the job that takes any, on one line."""
    return ", ".join(f"{wait} {minutes:.1f}" for wait, minutes in plan.times.items() if round(minutes, 1))


def summary(plan: Plan) -> str:
    """Return the hardware and the plan's main choices on one line."""
    setup = plan.setup
    where = plan.hardware.name
    if setup.processes > 1:
        where = f"{setup.processes} x {where}"
    parts = []
    if setup.mixed_fp16:
        parts.append(f"mixed {setup.precision}")
    else:
        parts.append(setup.precision)
    if setup.quantize == "nf4":
        parts.append("NF4 base")
    elif setup.quantize == "stored":
        parts.append(f"{plan.estimate.base.packing_of(plan.estimate.base.spec.denoiser).name} base")
    parts.append(setup.optimizer)
    for name in ("gradient_checkpointing", "micro_batch", *_ONLY_TO_FIT):
        if value := plan.settings[name]:
            parts.append(f"{name} = {_toml(value)}")
    return f"{where}: {', '.join(parts)}"


def choices(plan: Plan) -> list[tuple[str, str, str]]:
    """Return a (setting, value, reason) row for each of the plan's choices."""
    return [(name, str(plan.settings[name]).lower(), reason) for name, reason in reasons(plan).items()]


def as_text(plan: Plan) -> str:
    """Return the plan as a table in plain text, below its notes and its advice."""
    rows = [f"  {name:<24}{value:<17}{why}".rstrip() for name, value, why in _rows(plan)]
    return "\n".join([*plan.notes, advice(plan), *rows])


def as_table(plan: Plan) -> str:
    """Return the plan as an HTML table, below its notes and its advice."""
    rows = ["".join(f'<td style="text-align:left">{as_html(cell)}</td>' for cell in row) for row in _rows(plan)]
    heading = as_html(" ".join([*plan.notes, advice(plan)]))
    return f"<p>{heading}</p><table><tr>{'</tr><tr>'.join(rows)}</tr></table>"


def _rows(plan: Plan) -> list[tuple[str, str, str]]:
    job = plan.job
    download = ""
    if plan.download_gib:
        download = f"including a download of {plan.download_gib:.1f}"
    rank = ""
    if job.training_method.has_frozen_base and job.training_method.adapts_layers:
        rank = f" at rank {job.rank}"
        if job.adapter != "lora":
            rank = f" of a {TITLES[job.adapter]}{rank}"
    rows = [
        ("recipe", "fast" if job.is_fast else "classic", counted(job.steps, "step") + rank),
        *choices(plan),
        *((stage, f"{peak:.2f} GiB", f"of {plan.budget_gib:.2f}") for stage, peak in plan.stages.items()),
        ("host RAM", f"{plan.ram_gib:.1f} GiB", f"of {plan.hardware.ram_gib:.1f}"),
        ("disk", f"{plan.disk_gib:.1f} GiB", download),
        *((part, "", place) for part, place in plan.files.items()),
        ("time", *duration(plan)),
        ("its minutes", "", times(plan)),
        ("a disconnect loses", f"{plan.minutes_at_risk:g} min", "at most, if the output folder outlives the machine"),
    ]
    if plan.job.varies_tags and plan.text_cache_gib:
        rows.append(
            ("varied captions", f"{plan.text_cache_gib:.2f} GiB", f"of the disk, for {plan.estimate.texts.count} texts")
        )
    if plan.mirrored_gib:
        rows.append(("mirrored", f"{plan.mirrored_gib:.2f} GiB", "copied to the output folder in all"))
        room = plan.estimate.disk_needs(plan.setup)[Need.MIRROR] / GIB
        rows.append(("room there", f"{room:.1f} GiB", "at the most; a free Drive has 14 for all your files"))
    return rows


def _toml(value: object) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return str(value).lower()

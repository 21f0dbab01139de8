"""The model card, and the job as it is shown to others."""

from __future__ import annotations

import html
import re
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.job import POLICIES, Job
from nbtrain.core.policy import PathKind
from nbtrain.data.captions import trigger_word
from nbtrain.runs.record import Record, diffusers_twin


def model_card(record: Record, repo_id: str, weight_name: str | None, step: int, gallery: dict[str, str]) -> str:
    """`gallery` maps picture files to their prompts. `weight_name` is None for a full model."""
    job = Job(**record.job)
    prompts = [concept.prompt for concept in job.all_concepts if concept.prompt]
    triggers = [word for concept in job.all_concepts if (word := trigger_word(concept))]
    metadata = {
        "base_model": record.base.repo,
        "library_name": "diffusers",
        **_licence(record),
        "pipeline_tag": "text-to-image",
        "instance_prompt": next(iter(prompts), None),
        "tags": [
            "text-to-image",
            "diffusers",
            "diffusers-training",
            "nbtrain",
            *(["lora", "template:sd-lora"] if weight_name else []),
        ],
        "widget": [{"text": prompt, "output": {"url": file}} for file, prompt in gallery.items()],
    }
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False, width=10**6)
    base = record.base.repo or (
        "nbtrain's practice model" if job.model == "practice" else f"a local {record.base.family} model"
    )
    example = next(iter([*prompts, *gallery.values()]), "a photo")
    sections = [
        f"# {_plain(repo_id.rpartition('/')[2])}",
        f"A {'LoRA for' if weight_name else 'fine-tune of'} {_plain(base)}, trained with nbtrain for {step} steps.",
        "`job.toml` has the settings.",
    ]
    if gallery:
        sections.append("<Gallery />")
    if triggers:
        sections += ["## Trigger words", f"Put **{_plain(', '.join(triggers))}** in your prompt: {_plain(example)}"]
    sections += ["## Use it in diffusers", f"```python\n{_snippet(record, repo_id, weight_name, example)}\n```"]
    if weight_name:
        if FAMILIES[record.base.family].lora_layout == "kohya":
            programs, places = "ComfyUI or A1111", "`models/loras` (ComfyUI) or `models/Lora` (A1111)"
        else:
            programs, places = "ComfyUI", "`models/loras` (ComfyUI)"
        sections += [f"## Use it in {programs}", f"Put `{weight_name}` in {places}."]
    return f"---\n{header}---\n\n" + "\n\n".join(sections) + "\n"


def shared_job(record: Record) -> str:
    """The job's settings, without the private ones, and with stand-ins for this machine's paths."""

    def stand_in(_name: str, kind: PathKind, path: str) -> str:
        return kind.stand_in if re.match(r"[/\\]|[A-Za-z]:[/\\]", path) else path

    def public(settings: dict[str, Any]) -> dict[str, Any]:
        private = POLICIES.where(lambda policy: policy.private)
        return {name: value for name, value in settings.items() if value is not None and name not in private}

    settings = POLICIES.with_paths(record.job, stand_in)
    return tomli_w.dumps(public(settings) | {"concepts": [public(concept) for concept in settings["concepts"]]})


def _licence(record: Record) -> dict[str, str | None]:
    name, link = record.base.licence, FAMILIES[record.base.family].licence_link
    return {"license": "other", "license_name": name, "license_link": link} if name and link else {"license": name}


def _snippet(record: Record, repo_id: str, weight_name: str | None, prompt: str) -> str:
    job, base = Job(**record.job), record.base
    imports, kind, load = ["import torch"], "DiffusionPipeline", "from_pretrained"
    if not weight_name:
        source = repr(repo_id)
    elif job.model == "practice":
        imports, source = ["import nbtrain", *imports], "nbtrain.practice_model()"
    elif base.file:
        kind, load = FAMILIES[base.family].pipeline, "from_single_file"
        source = repr(f"https://huggingface.co/{base.repo}/blob/main/{base.file}" if base.repo else base.file)
    else:
        source = repr(base.repo or "path/to/the/base/model")
    spec = FAMILIES[base.family]
    dtype = ", dtype=torch.bfloat16" if spec.denoiser_overflows_in_fp16 else ""
    lines = [
        "# Needs diffusers>=0.43 and peft>=0.22",
        *imports,
        f"from diffusers import {kind}",
        "",
        f"pipe = {kind}.{load}({source}{dtype})",
    ]
    if weight_name and (base.file or job.prediction_type != "auto"):
        lines.append(
            "pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config,"
            f" prediction_type={base.prediction_type!r})"
        )
    if weight_name:
        weight_name = diffusers_twin(Path(weight_name)).name if job.dora else weight_name
        lines.append(f"pipe.load_lora_weights({repo_id!r}, weight_name={weight_name!r})")
    to_card = "pipe.enable_model_cpu_offload()" if spec.has_large_text_encoder else 'pipe.to("cuda", torch.float16)'
    lines += ["if torch.cuda.is_available():", f"    {to_card}"]
    # A backtick is written as an escape, so that no prompt can end the code block.
    literal = repr(prompt).replace("`", r"\x60")
    return "\n".join([*lines, f"image = pipe(prompt={literal}, guidance_scale={job.guidance}).images[0]"])


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]#|~$!])", r"\\\1", html.escape(text, quote=False))

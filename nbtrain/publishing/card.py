"""Write a run's model card, and the job file that is published with it."""

from __future__ import annotations

import html

import tomli_w
import yaml

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import Terms
from nbtrain.data.captions.subject_prompts import subject_prompts
from nbtrain.data.captions.triggers import has_word
from nbtrain.loras.lycoris import TITLES
from nbtrain.publishing.caveats import caveats
from nbtrain.publishing.snippet import usage_snippet
from nbtrain.runs.record import Record
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.private import is_private_place, without_private

_MARKDOWN_ESCAPES = str.maketrans({character: f"\\{character}" for character in "\\`*_[]#|~$!"})


def model_card(
    record: Record,
    repo_id: str,
    weight_name: str | None,
    step: int,
    gallery: dict[str, str],
    unfinished_steps: int | None = None,
) -> str:
    """Return the text of a repo's README.md.

    `gallery` maps picture files to their prompts. `weight_name` is None for a full model. `unfinished_steps` is the
    number of steps that the run is to have, if it has not done them all.
    """
    job = Job(**record.job)
    triggers = record.trigger_words
    prompts = [*subject_prompts(job), *gallery.values(), job.instruction or "a photo"]
    example = prompts[0]
    if triggers and not any(has_word(example, trigger) for trigger in triggers):
        example = f"{triggers[0]}, {example}"

    is_lora = job.training_method.adapts_layers
    if is_lora:
        kind = f"A {TITLES[job.adapter]} for"
    elif weight_name:
        kind = "An embedding for"
    else:
        kind = "A fine-tune of"
    duration = f"{step} steps"
    if job.is_fast:
        duration += " of its fast recipe"
    sections = [
        f"# {_escape(repo_id.rpartition('/')[2])}",
        f"{kind} {_base_in_words(record)}, trained with nbtrain for {duration}.",
        "`job.toml` has the settings.",
    ]
    if unfinished_steps:
        sections.append(f"**This run is unfinished.** These are its weights at step {step} of {unfinished_steps}.")
    usage = job.objective.card_text(vars(job), record.resolution)
    if usage:
        sections.append(usage)
    if gallery:
        sections.append("<Gallery />")
    if triggers:
        sections += ["## Trigger words", f"Put **{_escape(', '.join(triggers))}** in your prompt: {_escape(example)}"]
    if job.clip_skip:
        sections.append(f"It was trained with a CLIP skip of {job.clip_skip}, as A1111 and ComfyUI count it.")
    sections += ["## Use it in diffusers", f"```python\n{usage_snippet(record, repo_id, weight_name, example)}\n```"]
    if is_lora:
        if FAMILIES[record.base.family].lora_layout == "kohya" and not job.dora:
            programs = "ComfyUI or A1111"
            places = "`models/loras` (ComfyUI) or `models/Lora` (A1111)"
        else:
            programs = "ComfyUI"
            places = "`models/loras` (ComfyUI)"
        sections += [f"## Use it in {programs}", f"Put `{weight_name}` in {places}."]
    if weight_name:
        sections += caveats(record, "lora")
    header = _front_matter(record, job, gallery, is_lora)
    return f"---\n{header}---\n\n" + "\n\n".join(sections) + "\n"


def shared_job(record: Record) -> str:
    """Return the job as TOML, without its private settings, and with placeholders for this machine's paths."""
    settings = POLICIES.with_paths(
        record.job, lambda _, kind, place: kind.stand_in if is_private_place(place) else place
    )
    concepts = [without_private(concept) for concept in settings["concepts"]]
    return tomli_w.dumps(without_private(settings) | {"concepts": concepts})


def _front_matter(record: Record, job: Job, gallery: dict[str, str], is_lora: bool) -> str:
    """Return the YAML at the top of the card, from which the Hub takes its tags and its gallery."""
    task = job.objective.hub_task
    tags = [task, "diffusers", "diffusers-training", "nbtrain"]
    if is_lora:
        tags += ["lora", "template:sd-lora"]
    if job.embedding_vectors:
        tags.append("textual_inversion")
    metadata = {
        "base_model": record.base.repo,
        "library_name": "diffusers",
        **_licence(record),
        "pipeline_tag": task,
        "instance_prompt": next(iter(subject_prompts(job)), None),
        "tags": tags,
        "widget": [{"text": prompt, "output": {"url": file}} for file, prompt in gallery.items()],
    }
    stated = {key: value for key, value in metadata.items() if value}
    return yaml.safe_dump(stated, sort_keys=False, width=10**6)


def _licence(record: Record) -> Terms:
    base = record.base
    spec = FAMILIES[base.family]
    if base.terms is not None:
        return base.terms
    if record.job["model"] == "practice":
        return {"license": "apache-2.0"}
    if base.repo == spec.repo:
        return spec.terms
    return {}


def _base_in_words(record: Record) -> str:
    base = record.base
    if base.page:
        return f"[{_escape(base.file or base.family)}]({base.page})"
    if record.job["model"] == "practice":
        return "nbtrain's practice model"
    if base.repo:
        return _escape(base.repo)
    if base.file:
        return _escape(f"{base.file}, a {base.family} model")
    return _escape(f"a local {base.family} model")


def _escape(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    return html.escape(text, quote=False).translate(_MARKDOWN_ESCAPES)

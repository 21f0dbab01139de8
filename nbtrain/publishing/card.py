"""The model card, and the job as it is shown to others."""

from __future__ import annotations

import html
import re
from pathlib import Path

import tomli_w
import yaml

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import Terms
from nbtrain.core.families.stable_diffusion import ZERO_TERMINAL_SNR
from nbtrain.data.captions.subject_prompts import subject_prompts
from nbtrain.data.captions.triggers import has_word
from nbtrain.publishing.caveats import caveats
from nbtrain.runs.record import BaseRecord, Record, diffusers_twin
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.private import is_private_place, without_private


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
    prompts = subject_prompts(job)
    triggers = record.trigger_words
    task = "image-to-image" if job.has_pairs else "text-to-image"
    metadata = {
        "base_model": record.base.repo,
        "library_name": "diffusers",
        **_licence(record),
        "pipeline_tag": task,
        "instance_prompt": next(iter(prompts), None),
        "tags": [
            task,
            "diffusers",
            "diffusers-training",
            "nbtrain",
            *(["lora", "template:sd-lora"] if weight_name else []),
        ],
        "widget": [{"text": prompt, "output": {"url": file}} for file, prompt in gallery.items()],
    }
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False, width=10**6)
    kind = "LoRA for" if weight_name else "fine-tune of"
    recipe = " of its fast recipe" if job.is_fast else ""
    example = next(iter([*prompts, *gallery.values()]), job.instruction or "a photo")
    if triggers and not any(has_word(example, trigger) for trigger in triggers):
        example = f"{triggers[0]}, {example}"
    sections = [
        f"# {_plain(repo_id.rpartition('/')[2])}",
        f"A {kind} {_base_in_words(record)}, trained with nbtrain for {step} steps{recipe}.",
        "`job.toml` has the settings.",
    ]
    if unfinished_steps:
        sections.append(f"**This run is unfinished.** These are its weights at step {step} of {unfinished_steps}.")
    if job.has_pairs:
        sections.append(_pairs_in_words(job, record.resolution))
    if gallery:
        sections.append("<Gallery />")
    if triggers:
        sections += ["## Trigger words", f"Put **{_plain(', '.join(triggers))}** in your prompt: {_plain(example)}"]
    if job.clip_skip:
        sections.append(f"It was trained with a CLIP skip of {job.clip_skip}, as A1111 and ComfyUI count it.")
    sections += ["## Use it in diffusers", f"```python\n{_snippet(record, repo_id, weight_name, example)}\n```"]
    if weight_name:
        if FAMILIES[record.base.family].lora_layout == "kohya" and not job.dora:
            programs, places = "ComfyUI or A1111", "`models/loras` (ComfyUI) or `models/Lora` (A1111)"
        else:
            programs, places = "ComfyUI", "`models/loras` (ComfyUI)"
        sections += [f"## Use it in {programs}", f"Put `{weight_name}` in {places}."]
        sections += caveats(record, "lora")
    return f"---\n{header}---\n\n" + "\n\n".join(sections) + "\n"


def shared_job(record: Record) -> str:
    """The job's settings, without the private ones, and with stand-ins for this machine's paths."""

    settings = POLICIES.with_paths(
        record.job, lambda _, kind, place: kind.stand_in if is_private_place(place) else place
    )
    return tomli_w.dumps(without_private(settings) | {"concepts": list(map(without_private, settings["concepts"]))})


def _pairs_in_words(job: Job, side: int) -> str:
    learned = "It learned from pairs of before and after pictures"
    if job.degrade:
        harms = [harm for harm in ("blur", "noise", "jpeg") if getattr(job, f"degrade_{harm}")]
        learned = f"It learned to undo {', '.join([f'{job.degrade:g}x shrinking'] * (job.degrade > 1) + harms)}"
    return f"{learned}. Give it a source picture, scaled to the size of the result: about {side} px."


def _licence(record: Record) -> Terms:
    base, spec = record.base, FAMILIES[record.base.family]
    if base.terms is not None:
        return base.terms
    if record.job["model"] == "practice":
        return {"license": "apache-2.0"}
    return spec.terms if base.repo == spec.repo else {}


def _base_in_words(record: Record) -> str:
    base = record.base
    if base.page:
        return f"[{_plain(base.file or base.family)}]({base.page})"
    if record.job["model"] == "practice":
        return "nbtrain's practice model"
    return _plain(base.repo or (f"{base.file}, a {base.family} model" if base.file else f"a local {base.family} model"))


def _snippet(record: Record, repo_id: str, weight_name: str | None, prompt: str) -> str:
    job, base = Job(**record.job), record.base
    imports, kind, load = ["import torch"], "DiffusionPipeline", "from_pretrained"
    if not weight_name:
        source = repr(repo_id)
    elif job.model == "practice":
        imports, source = ["import nbtrain", *imports], "nbtrain.practice_model()"
    elif base.file:
        kind = (job.has_pairs and FAMILIES[base.family].source_pipeline) or FAMILIES[base.family].pipeline
        load = "from_single_file"
        source = repr(f"https://huggingface.co/{base.repo}/blob/main/{base.file}" if base.repo else base.file)
    else:
        source = repr(base.repo or "path/to/the/base/model")
    spec = FAMILIES[base.family]
    dtype = ", dtype=torch.bfloat16" if spec.denoiser_overflows_in_fp16 else ""
    if spec.is_modular:
        return _modular_snippet(source, _lora_loader(job, repo_id, weight_name or ""), prompt, job.guidance)
    vae = _vae_loader(base) if job.vae and weight_name else None
    lines = [
        "# Needs diffusers>=0.43 and peft>=0.22",
        *imports,
        f"from diffusers import {'AutoencoderKL, ' * bool(vae)}{kind}",
        *(["from diffusers.utils import load_image"] if job.has_pairs else []),
        "",
        *([f"vae = AutoencoderKL.{vae}"] if vae else []),
        f"pipe = {kind}.{load}({source}{', vae=vae' * bool(vae)}{dtype})",
    ]
    if weight_name and (base.file or job.prediction_type != "auto"):
        schedule = "".join(f", {key}={value!r}" for key, value in ZERO_TERMINAL_SNR.items() if base.ends_in_pure_noise)
        lines.append(
            "pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config,"
            f" prediction_type={base.prediction_type!r}{schedule})"
        )
    if weight_name:
        lines.append(_lora_loader(job, repo_id, weight_name))
    to_card = "pipe.enable_model_cpu_offload()" if spec.has_large_text_encoder else 'pipe.to("cuda", torch.float16)'
    lines += ["if torch.cuda.is_available():", f"    {to_card}"]
    arguments = [f"prompt={_literal(prompt)}", f"guidance_scale={job.guidance}"]
    if job.has_pairs:
        lines.append(f'source = load_image("source.png").resize(({record.resolution}, {record.resolution}))')
        arguments += ["image=source", *[f"image_guidance_scale={job.source_guidance}"] * (spec.source_as == "channels")]
    return "\n".join([*lines, f"image = pipe({', '.join(arguments)}).images[0]"])


def _modular_snippet(source: str, lora_loader: str, prompt: str, guidance: float) -> str:
    lines = [
        "# Needs diffusers>=0.43, peft>=0.22 and torchvision",
        "import torch",
        "from diffusers import ClassifierFreeGuidance, ModularPipeline",
        "",
        f"pipe = ModularPipeline.from_pretrained({source})",
        "pipe.load_components(dtype=torch.bfloat16)",
        f"pipe.update_components(guider=ClassifierFreeGuidance(guidance_scale={guidance}))",
        lora_loader,
        "if torch.cuda.is_available():",
        '    pipe.to("cuda")',
        f"image = pipe(prompt={_literal(prompt)}).images[0]",
    ]
    return "\n".join(lines)


def _lora_loader(job: Job, repo_id: str, weight_name: str) -> str:
    name = diffusers_twin(Path(weight_name)).name if job.dora else weight_name
    return f"pipe.load_lora_weights({repo_id!r}, weight_name={name!r})"


def _literal(prompt: str) -> str:
    """A backtick is written as an escape, so that no prompt can end the code block."""
    return repr(prompt).replace("`", r"\x60")


def _vae_loader(base: BaseRecord) -> str:
    repo, file = base.vae or (None, "")
    if repo and Path(file).name.startswith("diffusion_pytorch_model"):
        return f"from_pretrained({repo!r}, subfolder={file.rpartition('/')[0]!r})"
    source = f"https://huggingface.co/{repo}/blob/main/{file}" if repo else "path/to/the/vae.safetensors"
    return f"from_single_file({source!r})"


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]#|~$!])", r"\\\1", html.escape(text, quote=False))

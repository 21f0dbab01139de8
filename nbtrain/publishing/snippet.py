"""Write the Python code on a model card, which runs the published weights in diffusers."""

from __future__ import annotations

from pathlib import Path

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.stable_diffusion import ZERO_TERMINAL_SNR
from nbtrain.loras.embeddings import SDXL_KEYS, embedding_beside
from nbtrain.runs.record import BaseRecord, Record, diffusers_twin
from nbtrain.settings.job import Job


def usage_snippet(record: Record, repo_id: str, weight_name: str | None, prompt: str) -> str:
    """Return code that loads the repo's weights and generates an image. `weight_name` is None for a full model."""
    job = Job(**record.job)
    base = record.base
    spec = FAMILIES[base.family]

    if weight_name and job.adapter != "lora" and job.training_method.adapts_layers:
        return _nbtrain_snippet(record, repo_id, weight_name, prompt)

    imports = ["import torch"]
    pipeline = "DiffusionPipeline"
    loader = "from_pretrained"
    if not weight_name:
        source = repr(repo_id)
    elif job.model == "practice":
        imports.insert(0, "import nbtrain")
        source = "nbtrain.practice_model()"
    elif base.file and spec.streamed_parts:
        # diffusers reads few of a transformer's files, and a LoRA works on the model that they were made from.
        source = repr(base.lender.repo if base.lender else spec.repo)
    elif base.file:
        pipeline = spec.pipeline
        if job.objective.takes_source and spec.source_pipeline:
            pipeline = spec.source_pipeline
        loader = "from_single_file"
        source = repr(base.file)
        if base.repo:
            source = repr(_hub_link(base.repo, base.file))
    else:
        source = repr(base.repo or "path/to/the/base/model")
    if spec.is_modular:
        return _modular_snippet(record, source, _load_lora(job, repo_id, weight_name or ""), prompt)

    classes = [pipeline]
    load_arguments = [source]
    lines = []
    if job.vae and weight_name and not spec.streamed_parts:
        classes.insert(0, "AutoencoderKL")
        load_arguments.append("vae=vae")
        lines.append(_load_vae(base))
    if spec.denoiser_overflows_in_fp16:
        load_arguments.append("dtype=torch.bfloat16")
    imports.append(f"from diffusers import {', '.join(classes)}")
    lines.append(f"pipe = {pipeline}.{loader}({', '.join(load_arguments)})")

    if weight_name:
        if not spec.fixed_prediction and (base.file or job.prediction_type != "auto"):
            lines.append(_set_scheduler(base))
        if job.training_method.adapts_layers:
            lines.append(_load_lora(job, repo_id, weight_name))
        if job.embedding_vectors:
            lines += _load_embedding(record, repo_id, weight_name)
    lines.append("if torch.cuda.is_available():")
    if spec.has_large_text_encoder:
        lines.append("    pipe.enable_model_cpu_offload()")
    else:
        lines.append('    pipe.to("cuda", torch.float16)')

    call_arguments = [f"prompt={_literal(prompt)}", f"{spec.guidance_argument}={job.guidance}"]
    if job.objective.takes_source:
        imports.append("from diffusers.utils import load_image")
        lines.append(_load_sources(record))
        call_arguments.append("image=source")
        if spec.source_as == "channels":
            call_arguments.append(f"image_guidance_scale={job.source_guidance}")
    lines.append(f"image = pipe({', '.join(call_arguments)}).images[0]")
    return "\n".join(["# Needs diffusers>=0.43 and peft>=0.22", *imports, "", *lines])


def _nbtrain_snippet(record: Record, repo_id: str, weight_name: str, prompt: str) -> str:
    model = record.base.repo or "path/to/the/base/model"
    if record.job["model"] == "practice":
        model = "practice"
    elif record.base.repo and record.base.file:
        model = f"{record.base.repo}/{record.base.file}"
    lines = [
        "# diffusers does not load this kind of adapter. ComfyUI and nbtrain do.",
        "import nbtrain",
        "from huggingface_hub import snapshot_download",
        "",
        f"folder = snapshot_download({repo_id!r})",
        f"adapter = nbtrain.Lora(folder + {'/' + weight_name!r}, model={model!r})",
        f"[image] = adapter.sample({_literal(prompt)}, count=1)",
    ]
    return "\n".join(lines)


def _load_embedding(record: Record, repo_id: str, weight_name: str) -> list[str]:
    if Job(**record.job).training_method.adapts_layers:
        weight_name = embedding_beside(Path(weight_name)).name
    word = record.trigger_words[0]
    lines = [
        "from huggingface_hub import hf_hub_download",
        "from safetensors.torch import load_file",
        f"vectors = load_file(hf_hub_download({repo_id!r}, {weight_name!r}))",
    ]
    keys = {"text_encoder": word}
    if len(FAMILIES[record.base.family].text_encoders) > 1:
        keys = SDXL_KEYS
    for part, key in keys.items():
        tokenizer = part.replace("text_encoder", "tokenizer")
        arguments = f"vectors[{key!r}], {_literal(word)}, pipe.{tokenizer}, pipe.{part}"
        lines.append(f"pipe.load_textual_inversion({arguments})")
    return lines


def _load_sources(record: Record) -> str:
    size = (record.resolution, record.resolution)
    count = 1 + len(Job(**record.job).further_sources)
    if count == 1:
        return f'source = load_image("source.png").resize({size})'
    names = [f"source-{number}.png" for number in range(1, count + 1)]
    return f"source = [load_image(name).resize({size}) for name in {names}]"


def _modular_snippet(record: Record, source: str, load_lora: str, prompt: str) -> str:
    job = Job(**record.job)
    guidance = job.guidance
    arguments = f"prompt={_literal(prompt)}"
    sources = []
    if job.objective.takes_source:
        sources = ["from diffusers.utils import load_image", _load_sources(record)]
        arguments += ", image=source"
    classes = "ClassifierFreeGuidance, ModularPipeline"
    loading = [f"pipe = ModularPipeline.from_pretrained({source})"]
    if blocks := FAMILIES[record.base.family].upsampling_blocks:
        classes = f"ClassifierFreeGuidance, {blocks}"
        loading = [
            f"blocks = {blocks}()",
            'blocks.sub_blocks.pop("prompt_upsampler")  # it would reword the prompt, and its trigger with it',
            f"pipe = blocks.init_pipeline({source})",
        ]
    lines = [
        "# Needs diffusers>=0.43, peft>=0.22 and torchvision",
        "import torch",
        f"from diffusers import {classes}",
        "",
        *loading,
        "pipe.load_components(dtype=torch.bfloat16)",
        f"pipe.update_components(guider=ClassifierFreeGuidance(guidance_scale={guidance}))",
        load_lora,
        "if torch.cuda.is_available():",
        '    pipe.to("cuda")',
        *sources,
        f"image = pipe({arguments}).images[0]",
    ]
    return "\n".join(lines)


def _load_vae(base: BaseRecord) -> str:
    repo, file = base.vae or (None, "")
    if not repo:
        return "vae = AutoencoderKL.from_single_file('path/to/the/vae.safetensors')"
    subfolder, _, name = file.rpartition("/")
    if name.startswith("diffusion_pytorch_model"):
        return f"vae = AutoencoderKL.from_pretrained({repo!r}, subfolder={subfolder!r})"
    return f"vae = AutoencoderKL.from_single_file({_hub_link(repo, file)!r})"


def _set_scheduler(base: BaseRecord) -> str:
    changes: dict[str, object] = {"prediction_type": base.prediction_type}
    if base.ends_in_pure_noise:
        changes.update(ZERO_TERMINAL_SNR)
    arguments = ", ".join(f"{key}={value!r}" for key, value in changes.items())
    return f"pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, {arguments})"


def _load_lora(job: Job, repo_id: str, weight_name: str) -> str:
    if job.dora:
        weight_name = diffusers_twin(Path(weight_name)).name
    return f"pipe.load_lora_weights({repo_id!r}, weight_name={weight_name!r})"


def _hub_link(repo: str, file: str) -> str:
    return f"https://huggingface.co/{repo}/blob/main/{file}"


def _literal(prompt: str) -> str:
    """Return a prompt as a Python string literal. Backticks are escaped, so that it cannot end the code block."""
    return repr(prompt).replace("`", r"\x60")

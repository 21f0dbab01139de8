"""Count FLOPs and operator launches with a T4's settings, at full size on fake tensors. This needs no GPU."""

from __future__ import annotations

import math

import torch

import nbtrain
from nbtrain.models.describe import describe
from nbtrain.settings.fast_recipe import USUAL_PHOTOS
from nbtrain.settings.job import ModelJob
from nbtrain.settings.preview_spacing import VALIDATION_DRAWS
from nbtrain.worker.families.values import SamplingSettings
from nbtrain.worker.profiling import dummy_inputs
from nbtrain.worker.profiling.operators import OperatorCount
from nbtrain.worker.profiling.plain_peft import PlainPeft, with_peft_adapters
from nbtrain.worker.profiling.trace import FakeJob, trace_update

TERA = 1e12
STEPS = 800
CLASS_IMAGES = 200
STOCK_SAMPLER_STEPS = 50


def usual_job(model: str, **settings: object) -> nbtrain.Job:
    """Return a job with the diffusers scripts' rank and layers, and their prior in every step."""
    job = ModelJob(model=model, class_prompt="a dog", steps=STEPS, rank=4, targets="attention", prior_every=1)
    return job.replace(**settings)


def our_step(job: nbtrain.Job) -> OperatorCount:
    """Count the operators of nbtrain's step."""
    return trace_update(job, describe(job), nbtrain.plan(job, gpu="T4").setup)[1]


def plain_step(job: nbtrain.Job, checkpointing: bool = False) -> OperatorCount:
    """Count the operators of plain peft's step, under fp16 autocast on cached inputs. Neither has a loss scaler."""
    fake = FakeJob(job, describe(job), nbtrain.plan(job, gpu="T4").setup)
    unet = with_peft_adapters(fake.empty("unet", torch.float16), job.rank)
    if checkpointing:
        unet.enable_gradient_checkpointing()
    unet = fake.faked(unet)
    with fake.running():
        plain = PlainPeft(fake.context, unet)
        batch = fake.batch(2)
        plain.scaler = torch.amp.GradScaler("cpu", enabled=False)
        for _ in range(2):  # the first step also makes the optimizer's state
            with OperatorCount() as count:
                plain.step([2], lambda _: batch)
    return count


def stage_flops(job: nbtrain.Job) -> dict[str, int]:
    """Return the FLOPs of each stage for one picture or caption."""
    base = describe(job)
    fake = FakeJob(job, base, nbtrain.plan(job, gpu="T4").setup)
    family = fake.context.family
    side = base.resolution
    parts = {part: fake.part(part, torch.float16) for part in base.spec.weighted_parts}
    with fake.running(), torch.no_grad():
        batch = fake.batch(1)
        stages = {
            "text": lambda: family.encode_text(parts, dummy_inputs.tokens(fake.context, 1)),
            "encode": lambda: family.encode_images(parts["vae"], torch.empty(1, 3, side, side)),
            "decode": lambda: family.decode(parts["vae"], batch.latents),
            "denoise": lambda: family.predict(parts["unet"], batch.latents.half(), batch.levels, batch.conditioning),
        }
        flops = {}
        for name, run in stages.items():
            with OperatorCount() as count:
                run()
            flops[name] = count.flops
    return flops


def class_image_flops(job: nbtrain.Job, each: dict[str, int]) -> int:
    """Return the FLOPs to generate and encode the job's class images, given those of `stage_flops`."""
    sampler = SamplingSettings(512, 512, job.sample_steps, job.guidance, job.class_guided_share)
    guided_steps = sum(sampler.is_guided(step) for step in range(sampler.steps))
    passes = sampler.steps + guided_steps
    return job.num_class_images * (passes * each["denoise"] + each["decode"] + each["encode"])


def default_job_flops(job: nbtrain.Job, each: dict[str, int]) -> tuple[float, float]:
    """Return the FLOPs of a mean step, and of the whole job from cold caches with its previews."""
    photo_alone = job.replace(class_prompt=None, steps=job.steps)
    step = (our_step(job).flops + (job.prior_every - 1) * our_step(photo_alone).flops) / job.prior_every
    preview = (2 * job.sample_steps + VALIDATION_DRAWS) * each["denoise"] + each["decode"]
    encoding = USUAL_PHOTOS * each["encode"] + 3 * each["text"]
    previews = math.ceil(job.steps / job.preview_every)
    return step, job.steps * step + class_image_flops(job, each) + previews * preview + encoding


def compare(label: str, ours: float, theirs: float) -> None:
    """Print two FLOP counts and their ratio."""
    print(f"{label}: {ours / TERA:,.2f} against {theirs / TERA:,.2f} TFLOP, {theirs / ours:.3f}x fewer", flush=True)


def main() -> None:
    """Print nbtrain's counts beside those of peft and of the diffusers scripts."""
    job = usual_job("sd15", num_class_images=CLASS_IMAGES)
    ours = our_step(job)
    plain = plain_step(job)
    each = stage_flops(job)
    launches = ours.launches.total(), plain.launches.total()
    print(f"SD1.5 launches: {launches[0]:,} against peft's {launches[1]:,}, {1 - launches[0] / launches[1]:.0%} fewer")
    print(f"Waits for the device, beside the one for the loss scaler: {ours.waits}")
    # The diffusers scripts encode both pictures in every step, and the SD1.5 one both captions too.
    stock_step = plain.flops + 2 * (each["encode"] + each["text"])
    stock_job = STEPS * stock_step + CLASS_IMAGES * (2 * STOCK_SAMPLER_STEPS * each["denoise"] + each["decode"])
    compare("SD1.5 step, the diffusers recipe", ours.flops, stock_step)
    compare("Whole job, class images cached", STEPS * ours.flops, stock_job)
    for label, variant in {
        "default": job,
        "class_guided_share = 0.5": job.replace(class_guided_share=0.5),
        "prior_teacher = true": usual_job("sd15", prior_teacher=True),
    }.items():
        compare(f"Whole job, {label}", STEPS * our_step(variant).flops + class_image_flops(variant, each), stock_job)
    for recipe, settings in {"published": {"prior_every": 1}, "default": {}, "fast": {"recipe": "fast"}}.items():
        job = ModelJob(model="sd15", class_prompt="a dog", **settings)
        step, whole = default_job_flops(job, each)
        compare(f"The {recipe} recipe's mean step", step, stock_step)
        compare(f"Its whole default job of {job.steps} steps, with previews", whole, stock_job)
        compare(
            f"The same, without previews and with {STEPS} steps", STEPS * step + class_image_flops(job, each), stock_job
        )
    job = usual_job("sdxl")
    ours = our_step(job)
    always = plain_step(job, checkpointing=True)
    compare("SDXL step, the diffusers recipe", ours.flops, always.flops + 2 * stage_flops(job)["encode"])
    compare("SDXL step, always checkpointing", ours.flops, always.flops)


if __name__ == "__main__":
    main()

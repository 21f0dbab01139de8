"""Run the main job at full size on real photos: check, class images, train, sample, export and push.

CONFIGS is a copy of an SD1.x repo without its weights. It gets the real sd-vae-ft-mse, and random fp16 weights for
every other part. The push goes to the tests' Hub on the loopback interface. The photos' cached latents are then decoded
and compared with the photos, and the sample with stock diffusers'.

OUTPUT gets the model (3 GB), the cache, the run and sheet.png. Running it again continues the job.
"""

from __future__ import annotations

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file

import nbtrain
from nbtrain import events
from nbtrain.core import pictures
from nbtrain.data.photos import Photo
from nbtrain.data.report import Report
from nbtrain.worker.cache import _key as latent_key

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import hub_server

PROMPT = "a photo of sks dog"
CLASS_PROMPT = "a photo of dog"
VAE = "stabilityai/sd-vae-ft-mse"
REPO = "me/dog-lora"
LOWEST_PSNR = 22.0
"""In dB. Latents of another picture, or at a wrong scale, decode to far less."""


def build_model(configs: Path, folder: Path) -> None:
    """Copy the configs to `folder`, and add the weights under the repo's own file names."""
    partial = folder.with_suffix(".partial")
    for config in configs.rglob("*"):
        if config.is_file():
            copy = partial / config.relative_to(configs)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(config, copy)

    name = "diffusion_pytorch_model.safetensors"
    shutil.copyfile(hf_hub_download(VAE, name), partial / "vae" / name)

    torch.manual_seed(0)
    unet_config = diffusers.UNet2DConditionModel.load_config(partial / "unet")
    weights = diffusers.UNet2DConditionModel.from_config(unet_config).half().state_dict()
    save_file(weights, partial / "unet" / "diffusion_pytorch_model.fp16.safetensors", {"format": "pt"})
    for part, kind in {
        "text_encoder": transformers.CLIPTextModel,
        "safety_checker": StableDiffusionSafetyChecker,
    }.items():
        weights = kind(kind.config_class.from_pretrained(partial / part)).half().state_dict()
        if part == "text_encoder":  # the published file has a level that transformers 5 has dropped
            weights = {f"text_model.{name.removeprefix('text_model.')}": value for name, value in weights.items()}
        save_file(weights, partial / part / "model.fp16.safetensors", {"format": "pt"})
    partial.rename(folder)


def make_job(options: argparse.Namespace, model: Path, output: Path) -> nbtrain.Job:
    """Return the default job on the CPU, with only the amounts of work that were asked for changed."""
    amounts = {
        "steps": options.steps,
        "sample_steps": options.sample_steps,
        "num_class_images": options.class_images,
    }
    given = {name: value for name, value in amounts.items() if value is not None}
    return nbtrain.Job(
        model=model,
        images=options.photos,
        prompt=PROMPT,
        class_prompt=CLASS_PROMPT,
        output=output,
        device="cpu",
        **given,
    )


@contextmanager
def timed(stage: str) -> Iterator[None]:
    """Print how long the block took."""
    start = time.perf_counter()
    yield
    print(f"{stage}: {time.perf_counter() - start:.1f} s", flush=True)


def show_event(event: events.Event) -> None:
    """Print each step and each notice."""
    if isinstance(event, events.Step):
        print(f"  step {event.step} of {event.total}: loss {event.loss:.3f}, {event.seconds:.1f} s", flush=True)
    elif isinstance(event, events.Notice):
        print(f"  {event.text}", flush=True)


def push(run: nbtrain.Run, home: Path) -> dict[str, bytes]:
    """Push the run to a Hub on the loopback interface, and return the files that arrived."""
    hub = hub_server.Hub()
    # The Hub client reads its endpoint at import, so the push needs a process of its own.
    environment = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": hub_server.WRITE_TOKEN,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
    }
    program = "import sys, nbtrain; nbtrain.Run(sys.argv[1]).push(sys.argv[2])"
    subprocess.run([sys.executable, "-c", program, run.path, REPO], env=environment, check=True)
    return hub.repos[REPO].files


def record_cpu_seconds(module: torch.nn.Module) -> list[float]:
    """Return a list that gets the CPU seconds of each call of `module`. Other programs hardly change those."""
    starts: list[float] = []
    seconds: list[float] = []
    module.register_forward_pre_hook(lambda *_: starts.append(time.process_time()))
    module.register_forward_hook(lambda *_: seconds.append(time.process_time() - starts.pop()))
    return seconds


def stock_pipeline(model: Path, weights: Path) -> Any:
    """Load the model and the LoRA with stock diffusers, and give it nbtrain's sampler."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model, variant="fp16", dtype=torch.float32)
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.load_lora_weights(weights)
    print(f"diffusers adapted {sum(hasattr(layer, 'lora_A') for layer in pipeline.unet.modules())} layers")
    return pipeline


@torch.no_grad()
def decode_cached(pipeline: Any, cache: Path, photo: Photo) -> Image.Image:
    """Decode the mean of the latents that training cached for `photo`."""
    [file] = (cache / "latents").rglob(f"{latent_key(photo, False)}.safetensors")
    latents = load_file(file)["mean"]
    pixels = pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor).sample
    return pipeline.image_processor.postprocess(pixels)[0]


def difference(one: Image.Image, other: Image.Image) -> np.ndarray:
    """Return the absolute difference of each value, from 0 to 255."""
    return np.abs(np.asarray(one, int) - np.asarray(other, int))


def psnr(one: Image.Image, other: Image.Image) -> float:
    """Return the peak signal-to-noise ratio in dB, over 8-bit RGB."""
    return 10 * math.log10(255**2 / np.square(difference(one, other)).mean())


def compare_photos(report: Report, pipeline: Any, cache: Path, sheet: Path) -> list[float]:
    """Print and return each photo's PSNR after encoding and decoding, and save both versions on a sheet."""
    crops = []
    decoded = []
    ratios = []
    for photo in report.photos:
        crops.append(report.crop(photo).convert("RGB"))
        decoded.append(decode_cached(pipeline, cache, photo))
        ratios.append(psnr(crops[-1], decoded[-1]))
        print(f"  {photo.file}, {photo.bucket[0]}x{photo.bucket[1]}: {ratios[-1]:.2f} dB", flush=True)
    rows = [("The photos, as training crops them", crops), ("Their cached latents, decoded", decoded)]
    pictures.labelled_rows(rows, 512, [f"{ratio:.1f} dB" for ratio in ratios]).save(sheet)
    print(f"The mean PSNR is {statistics.mean(ratios):.2f} dB. The sheet is {sheet}.")
    return ratios


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path)
    for flag in ("--steps", "--sample-steps", "--class-images"):
        parser.add_argument(flag, type=int, help="default: nbtrain's own")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    output = options.output.absolute()
    model = output / "model"
    cache = output / "cache"
    os.environ["NBTRAIN_CACHE"] = str(cache)
    if not model.exists():
        build_model(options.configs, model)
    job = make_job(options, model, output / "run")

    with timed("check"):
        report = nbtrain.check(job)
    with timed("class images"):
        class_images = nbtrain.cache_priors(job, show_event)
    with timed("train"):
        run = nbtrain.train(job, show_event)
    run.require_finished()
    with timed("sample"):
        [sample] = run.sample(PROMPT, 1, on_event=show_event)
    [base_sample] = run.sample(PROMPT, 1, base=True, on_event=show_event)
    nbtrain.release()
    with timed("export"):
        weights = run.export(on_event=show_event)
    with timed("push"):
        pushed = push(run, output / "hub-home")
    print(f"{len(report.photos)} photos, {len(class_images)} class images, {run.step} steps")
    print(f"The Hub has {', '.join(sorted(pushed))}.")

    pipeline = stock_pipeline(model, weights)
    unet_seconds = record_cpu_seconds(pipeline.unet)
    decode_seconds = record_cpu_seconds(pipeline.vae.decoder)
    ratios = compare_photos(report, pipeline, cache, output / "sheet.png")
    stock = pipeline(
        PROMPT,
        num_inference_steps=run.job.sample_steps,
        guidance_scale=run.job.guidance,
        generator=torch.manual_seed(0),
    )
    gap = difference(sample, stock.images[0]).max()
    effect = difference(sample, base_sample).max()
    print(f"The sample is {gap} of 255 from stock diffusers', and {effect} from the base model's.")
    print(f"Median CPU seconds in stock diffusers, on {torch.get_num_threads()} thread(s):")
    print(f"  {statistics.median(unet_seconds):.1f} for a guided UNet pass (a batch of two)")
    print(f"  {statistics.median(decode_seconds):.1f} for a VAE decode")

    problems = []
    if "stock layers" in (run.path / "log.jsonl").read_text():
        problems.append("The job fell back from the tuned step.")
    if weights.read_bytes() not in pushed.values():
        problems.append("The exported weights did not reach the Hub.")
    if min(ratios) < LOWEST_PSNR:
        problems.append(f"A decoded photo is under {LOWEST_PSNR} dB.")
    if gap > 1:
        problems.append("The sample is not stock diffusers'.")
    if effect <= 1:
        problems.append("The LoRA changes the sample too little for the comparison to tell. Give more --steps.")
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()

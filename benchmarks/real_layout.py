"""The main job at full size: a LoRA with prior preservation at 512 px through `nbtrain train`, then stock diffusers.

CONFIGS is a copy of an SD1.x repo without its weights. Random fp16 weights are added under the repo's own file names.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import nbtrain

PROMPT, STEPS, SAMPLE_STEPS = "a photo of sks dog", 3, 2


def add_weights(folder: Path) -> None:
    import diffusers
    import torch
    import transformers
    from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
    from safetensors.torch import save_file

    torch.manual_seed(0)
    for part, kind in {"unet": diffusers.UNet2DConditionModel, "vae": diffusers.AutoencoderKL}.items():
        module = kind.from_config(kind.load_config(folder / part)).half()
        save_file(module.state_dict(), folder / part / "diffusion_pytorch_model.fp16.safetensors", {"format": "pt"})
    for part, kind in {
        "text_encoder": transformers.CLIPTextModel,
        "safety_checker": StableDiffusionSafetyChecker,
    }.items():
        weights = kind(kind.config_class.from_pretrained(folder / part)).half().state_dict()
        if part == "text_encoder":  # the published file has a level that transformers 5 has dropped
            weights = {f"text_model.{name.removeprefix('text_model.')}": value for name, value in weights.items()}
        save_file(weights, folder / part / "model.fp16.safetensors", {"format": "pt"})


def stock_picture(model: Path, run: nbtrain.Run) -> np.ndarray:
    import diffusers
    import torch

    pipe = diffusers.DiffusionPipeline.from_pretrained(model, variant="fp16", dtype=torch.float32)
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.load_lora_weights(run.weights)
    print(f"diffusers adapted {sum(hasattr(layer, 'lora_A') for layer in pipe.unet.modules())} layers")
    return np.asarray(pipe(PROMPT, num_inference_steps=SAMPLE_STEPS, generator=torch.manual_seed(0)).images[0], int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    parser.add_argument("photos", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, file = Path(scratch, "model"), Path(scratch, "job.toml")
        shutil.copytree(options.configs, model, copy_function=shutil.copyfile)
        add_weights(model)
        brief = {"steps": STEPS, "num_class_images": 2, "sample_steps": SAMPLE_STEPS, "learning_rate": 0.01}
        prompts = {"prompt": PROMPT, "class_prompt": "a photo of dog"}
        nbtrain.Job(model=model, images=options.photos, output=f"{scratch}/run", device="cpu", **prompts, **brief).save(
            file
        )
        done = subprocess.run(
            [sys.executable, "-m", "nbtrain", "train", file, "--json"], stdout=subprocess.PIPE, check=True
        )
        run = nbtrain.Run(json.loads(done.stdout)["run"])
        log = (run.path / "log.jsonl").read_text()
        if "stock layers" in log:
            raise SystemExit("The job fell back from the tuned step.")
        events = map(json.loads, log.splitlines())
        print(run.to_json(), *(f"{event['seconds']:.1f} s" for event in events if event["event"] == "Step"))
        ours, base = (np.asarray(run.sample(PROMPT, 1, base=base)[0], int) for base in (False, True))
        nbtrain.release()
        gap, effect = np.abs(ours - stock_picture(model, run)).max(), np.abs(ours - base).max()
    print(f"The sample is {gap} of 255 from stock diffusers', and {effect} from the base model's.")
    raise SystemExit(not gap <= 1 < effect)


if __name__ == "__main__":
    main()

"""Train the practice model from nothing: `python -m nbtrain.worker.practice.make WORK_FOLDER`.

The model is written to WORK_FOLDER/model. Run the command again to continue after an interruption.
"""

from __future__ import annotations

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import StableDiffusionPipeline
from diffusers.models.attention_processor import AttnProcessor
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from nbtrain.core.files import read_json, write_json
from nbtrain.core.practice import PRACTICE_MARK
from nbtrain.practice import world
from nbtrain.worker.practice.architecture import build_pipeline

PICTURES = 40_000
VAE_STEPS = 5_000
VAE_BATCH = 8
UNET_STEPS = 11_000
UNET_BATCH = 32
EVEN_STEPS = 4_750


def example(index: int) -> tuple[world.Toy, str, random.Random]:
    """Return the toy and the scene of the training picture with this index, and its random generator."""
    rng = random.Random(index)
    return world.random_toy(rng), rng.choice(list(world.SCENES)), rng


def pictures(start: int, count: int) -> Tensor:
    """Render `count` consecutive training pictures, with pixels from -1 to 1."""
    pixels = np.stack([np.asarray(world.draw(*example(i))) for i in range(start, start + count)])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def fit(model: nn.Module, loss_at: Callable[[int], Tensor], steps: int, rate: float, state_file: Path) -> None:
    """Train a model, continuing from `state_file` if it exists.

    The hidden matrices use Muon and the other weights AdamW. The rate warms up, stays constant and decays to zero.
    """
    hidden = []
    others = []
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and min(parameter.shape[:2]) > 8 and "embedding." not in name:
            hidden.append(parameter)
        else:
            others.append(parameter)
    # torch's Muon takes matrices only, so it is given flat views of the convolutions.
    matrices = [p.detach().view(len(p), -1) for p in hidden]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0.05, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0, fused=True),
    ]
    done = 0
    total = 0.0
    began = time.monotonic()
    if state_file.exists():
        state = torch.load(state_file)
        done = state["step"]
        model.load_state_dict(state["model"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
    for step in range(done + 1, steps + 1):
        torch.manual_seed(step)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_at(step)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for matrix, parameter in zip(matrices, hidden, strict=True):
            matrix.grad = None
            if parameter.grad is not None:
                matrix.grad = parameter.grad.reshape(matrix.shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(step / 100, 1, (steps - step + 1) / (0.4 * steps))
            optimizer.step()
        total += loss.item()
        if step % 250 == 0 or step == steps:
            print(
                f"{state_file.stem} {step}/{steps}  loss {total / 250:.4f}  {time.monotonic() - began:.0f} s",
                flush=True,
            )
            state = {"step": step, "model": model.state_dict(), "optimizers": [o.state_dict() for o in optimizers]}
            torch.save(state, state_file.with_suffix(".part"))
            state_file.with_suffix(".part").replace(state_file)
            total = 0.0


def train_vae(pipe: StableDiffusionPipeline, work: Path) -> None:
    """Train the VAE to reconstruct the pictures."""

    def loss_at(step: int) -> Tensor:
        pixels = pictures(step * VAE_BATCH, VAE_BATCH)
        posterior = pipe.vae.encode(pixels).latent_dist
        # Extra noise teaches the decoder to forgive the UNet's small errors.
        latents = posterior.sample() + 0.1 * torch.rand(VAE_BATCH, 1, 1, 1) * torch.randn_like(posterior.mean)
        error = pipe.vae.decode(latents).sample.float() - pixels
        return error.abs().mean() + 2 * error.square().mean() + 4e-6 * posterior.kl().float().mean()

    fit(pipe.vae, loss_at, VAE_STEPS, 2e-3, work / "vae.pt")


@torch.no_grad()
def encode_pictures(pipe: StableDiffusionPipeline, work: Path) -> Tensor:
    """Return the scaled latents of all training pictures, and set the VAE's scaling factor from them."""
    file = work / "latents.safetensors"
    if not file.exists():
        groups = [pipe.vae.encode(pictures(start, 8)).latent_dist.sample() for start in range(0, PICTURES, 8)]
        save_file({"latents": torch.cat(groups)}, file)
    latents = load_file(file)["latents"]
    pipe.vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    return latents * pipe.vae.config.scaling_factor


def train_denoiser(pipe: StableDiffusionPipeline, latents: Tensor, steps: int, work: Path) -> None:
    """Train the UNet and the text encoder together."""
    pipe.unet.set_attn_processor(AttnProcessor())  # at this size, plain attention is faster on a CPU

    def loss_at(step: int) -> Tensor:
        rng = random.Random(step)
        chosen = rng.sample(range(PICTURES), UNET_BATCH)
        captions = []
        for index in chosen:
            if rng.random() < 0.08:  # empty captions teach the unconditional prediction that guidance needs
                captions.append("")
            else:
                toy, scene, _ = example(index)
                captions.append(world.caption(toy, scene, rng))
        tokens = pipe.tokenizer(captions, padding="max_length", return_tensors="pt").input_ids
        clean = latents[chosen]
        noise = torch.randn_like(clean)
        levels = (torch.arange(UNET_BATCH) + torch.rand(UNET_BATCH)) / UNET_BATCH
        if step > EVEN_STEPS:  # shapes and markings form at middling noise, and are the last thing to be learned
            levels += 0.08 * torch.sin(levels * 2 * torch.pi)
        timesteps = (levels * 1000).long().clamp(max=999)
        noisy = pipe.scheduler.add_noise(clean, noise, timesteps)
        predicted = pipe.unet(noisy, timesteps, pipe.text_encoder(tokens)[0]).sample
        return F.mse_loss(predicted.float(), pipe.scheduler.get_velocity(clean, noise, timesteps))

    fit(nn.ModuleList([pipe.unet, pipe.text_encoder]), loss_at, steps, 1.5e-3, work / "unet.pt")


def save(pipe: StableDiffusionPipeline, folder: Path) -> None:
    """Store fp16 weights under fp32 configs, so that every component loads as fp32 by default."""
    pipe.save_pretrained(folder)
    write_json(folder / "model_index.json", read_json(folder / "model_index.json") | {PRACTICE_MARK: True})
    for file in folder.glob("*/*.safetensors"):
        save_file({name: tensor.half() for name, tensor in load_file(file).items()}, file, {"format": "pt"})


def main() -> None:
    """Run all stages of training from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=UNET_STEPS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    pipe = build_pipeline()
    train_vae(pipe, options.work)
    train_denoiser(pipe, encode_pictures(pipe, options.work), options.steps, options.work)
    save(pipe, options.work / "model")


if __name__ == "__main__":
    main()

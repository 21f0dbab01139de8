"""The loop: what it trains on, and that memory switches leave the result alone."""

import math
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image
from support import tiny
from support.helpers import (
    COLOURS,
    Log,
    distance,
    encoded,
    identical,
    learned,
    pixel_gap,
    refused,
    tensors,
    train,
    write_files,
)

import nbtrain
from nbtrain import TrainingError, events
from nbtrain.data.photos import Photo
from nbtrain.worker.encoding import to_pixels
from nbtrain.worker.families.sd import StableDiffusion
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.schedule import rate_factor
from nbtrain.worker.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("inline")
PRIOR = {"class_prompt": "a photo of ball"}


def spy(monkeypatch, owner, name, note):
    """Keep `note(self, result, *arguments)` for each call of a method."""
    notes = []
    original = getattr(owner, name)

    def wrapper(self, *arguments):
        result = original(self, *arguments)
        notes.append(note(self, result, *arguments))
        return result

    monkeypatch.setattr(owner, name, wrapper)
    return notes


def gradients(monkeypatch):
    return spy(
        monkeypatch, Trainer, "clip", lambda self, _: torch.cat([w.grad.flatten() for w in self.weights.values()])
    )


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("train_text_encoder", [False, True])
def test_exactly_the_chosen_parts_are_trained(job, models, method, train_text_encoder):
    run = train(
        job,
        model=models["sd15"],
        method=method,
        train_text_encoder=train_text_encoder,
        gradient_checkpointing=True,
        steps=2,
        **PRIOR,
    )
    result = tensors(run.weights)
    start = tensors(models["sd15"])
    if method == "lora":
        ups = {name: value for name, value in result.items() if "lora_up" in name}
        assert all(value.any() for value in ups.values())
        changed = {"text_encoder" if name.startswith("lora_te") else "unet" for name in ups}
    else:
        changed = {name.split(".")[0] for name in start if not result[name].equal(start[name])}
    assert changed == ({"unet", "text_encoder"} if train_text_encoder else {"unet"})
    assert run.record.plan["optimizer"] == ("adamw8bit" if method == "full" else "adamw")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_memory_switches_leave_the_gradients_the_same(job, models, method, monkeypatch):
    job = job.replace(
        model=models["sd15"],
        method=method,
        steps=2,
        batch_size=3,
        train_text_encoder=True,
        optimizer="adamw",
        ema=True,
        learning_rate=1e-4,
        **PRIOR,
    )
    seen = gradients(monkeypatch)
    plain = train(job)
    switches = [{"micro_batch": 1}, {"micro_batch": 4}, {"batch_size": 1, "gradient_accumulation": 3}]
    for index, switch in enumerate(switches):
        train(job, output=f"split-{index}", **switch)
        assert (seen[-1] - seen[1]).norm() < 1e-3 * seen[1].norm(), switch
    switches = [
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": 0.5},
        {"offload_optimizer": True, "offload_ema": True},
    ]
    for index, switch in enumerate(switches):
        assert identical(plain, train(job, output=f"exact-{index}", **switch)), switch


@pytest.mark.parametrize(
    ("switch", "most"),
    [
        ({"optimizer": "adamw8bit"}, 0.1),
        ({"optimizer": "paged_adamw8bit"}, 0.1),
        ({"vae_tiling": True}, 0.6),
        ({"precision": "bf16"}, 0.35),
    ],
)
@pytest.mark.slow
def test_the_other_switches_stay_close(job, switch, most):
    job = job.replace(rank=64, learning_rate=1e-4)
    plain = train(job)
    switched = train(job, output="other", **switch)
    assert 0 < distance(plain, switched) < most
    assert distance(plain, train(job, output="unrelated", seed=1)) > 1


def test_the_loss_is_the_subjects_mean_plus_the_weighted_class_mean(job, monkeypatch):
    batches = spy(monkeypatch, Batches, "__call__", lambda self, batch, draws: (self.context, batch, draws))
    log = Log()
    train(job, log, steps=1, batch_size=2, prior_weight=0.3, **PRIOR)
    [(context, batch, draws)] = batches
    pipe = tiny.stock(nbtrain.practice_model())
    noised = context.family.add_noise(batch.latents, batch.noise, batch.levels)
    text = pipe.encode_prompt([draw.caption for draw in draws], "cpu", 1, False)[0]
    errors = (pipe.unet(noised.latents, noised.timesteps, text).sample - noised.target).square()
    assert [draw.caption for draw in draws] == [job.prompt, PRIOR["class_prompt"]] * 2
    assert log.of(events.Step)[0].loss == pytest.approx(
        (errors[::2].mean() + 0.3 * errors[1::2].mean()).item(), rel=1e-4
    )


def test_every_latent_meets_its_own_caption(job, monkeypatch):
    shapes = dict(zip(["red", "green", "blue", "yellow"], [(64, 64), (128, 64), (64, 128), (128, 64)], strict=True))
    colours = dict(zip(shapes, COLOURS, strict=True)) | {"white": (250, 250, 250)}
    files = {f"{name}.png": encoded(Image.new("RGB", size, colours[name])) for name, size in shapes.items()}
    write_files("solid", files | {f"{name}.txt": name for name in shapes})
    write_files("own", {"a.png": encoded(Image.new("RGB", (90, 64), colours["white"]))})
    batches = spy(monkeypatch, Batches, "__call__", lambda self, batch, draws: batch)
    own = {"class_prompt": "white", "class_images": "own", "generate_class_images": False}
    train(job, images="solid", prompt=None, batch_size=3, steps=4, flip=True, **own)
    pipe = tiny.stock(nbtrain.practice_model())
    met = Counter()
    texts = {name: pipe.encode_prompt(name, "cpu", 1, False)[0][0] for name in colours}
    for batch in batches:
        pixels = pipe.vae.decode(batch.latents / pipe.vae.config.scaling_factor).sample.mean((2, 3)) * 127.5 + 127.5
        for seen, states, weight in zip(pixels, batch.conditioning.text["states"], batch.weights, strict=True):
            name = min(colours, key=lambda name: (seen - torch.tensor(colours[name])).abs().sum())
            if weight:  # the trial of the hardest step pairs the largest photo with the longest caption
                torch.testing.assert_close(states, texts[name])
                met[name] += 1
    assert met == {"red": 3, "green": 3, "blue": 3, "yellow": 3, "white": 12}


def test_each_step_draws_afresh_from_the_latent_distribution(job, monkeypatch):
    batches = spy(monkeypatch, Batches, "__call__", lambda self, batch, draws: batch.latents)
    train(job, images=f"{job.images}/beach.png", steps=2, batch_size=16)
    vae = tiny.stock(nbtrain.practice_model()).vae
    posterior = vae.encode(to_pixels(Image.open(f"{job.images}/beach.png"))).latent_dist
    scores = (torch.cat(batches) / vae.config.scaling_factor - posterior.mean) / posterior.std
    assert abs(scores.mean()) < 0.05
    assert scores.std(dim=0).mean().item() == pytest.approx(1, abs=0.05)


def test_encoders_are_gone_before_the_first_step_and_not_loaded_when_caches_are_warm(job, monkeypatch):
    loads = spy(monkeypatch, StableDiffusion, "load", lambda self, module, part, *_: (part, weakref.ref(module)))
    alive = []
    cold = train(job, Log(1, lambda: alive.extend(part for part, module in loads if module())), **PRIOR)
    assert alive == ["unet"]
    loads.clear()
    assert identical(cold, train(job, output="warm", **PRIOR))
    assert [part for part, _ in loads] == ["unet"]


def test_one_class_prompts_denoiser_is_gone_before_the_next_ones_is_loaded(job, monkeypatch):
    def note(self, module, part, *_):
        return part, weakref.ref(module), sum(name == "unet" and bool(earlier()) for name, earlier, _ in loads)

    loads = spy(monkeypatch, StableDiffusion, "load", note)
    train(job, concepts=[{"images": job.images, "prompt": "a sks box", "class_prompt": "a box"}], steps=1, **PRIOR)
    assert [others for part, _, others in loads if part == "unet"] == [0, 0, 0]


def test_repeats_flips_and_caption_dropout(job):
    photos = [Photo("", name, "text", name, (8, 8), (8, 8), repeats) for name, repeats in (("a", 3), ("b", 1))]
    draws = Draws(job.replace(flip=True, caption_dropout=0.2, batch_size=4), photos, {})
    steps = [draws.step(number) for number in range(200)]
    assert all(Counter(draw.photo.file for draw in step) == {"a": 3, "b": 1} for step in steps)
    assert len({tuple(draw.photo.file for draw in step) for step in steps}) == 4
    assert sum(draw.flipped for step in steps for draw in step) / 800 == pytest.approx(0.5, abs=0.06)
    assert sum(not draw.caption for step in steps for draw in step) / 800 == pytest.approx(0.2, abs=0.05)
    assert not any(
        draw.flipped or not draw.caption for number in range(50) for draw in Draws(job, photos, {}).step(number)
    )


@pytest.mark.parametrize(
    "setting",
    [{"min_snr_gamma": 1}, {"noise_offset": 0.5}, {"caption_dropout": 0.9}, {"flip": True}, {"optimizer": "prodigy"}],
)
def test_a_learning_setting_has_an_effect(job, setting):
    changed = train(job, output="changed", **setting)
    assert learned(changed).any()
    assert distance(train(job), changed) > 0.05


@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"])
def test_schedules_equal_diffusers(job, name):
    from diffusers.optimization import get_scheduler

    stock = get_scheduler(
        name, torch.optim.SGD([torch.zeros(1)], lr=1), num_warmup_steps=0, num_training_steps=20, num_cycles=3, power=2
    )
    ours = [rate_factor(job.replace(lr_schedule=name, steps=20), done, 20) for done in range(20)]
    assert ours == pytest.approx([stock.lr_lambdas[0](done) for done in range(20)], abs=1e-6)
    warm = job.replace(lr_schedule=name, steps=20, warmup_steps=4)
    assert [rate_factor(warm, done, warm.steps) for done in range(5)] == [0.25, 0.5, 0.75, 1, 1]


def test_the_export_is_the_moving_average(job, monkeypatch):
    history = spy(
        monkeypatch,
        Trainer,
        "update",
        lambda self, _: torch.cat([w.detach().flatten() for name, w in self.weights.items() if "lora_B" in name]),
    )
    run = train(job, ema=True, ema_decay=0.3)
    average = 0
    for step, weights in enumerate(history, 1):
        decay = min(0.3, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * weights
    torch.testing.assert_close(learned(run).sort().values, average.sort().values)


def test_fp16_keeps_fp32_weights_and_an_overflow_advances_nothing(job, models, monkeypatch):
    job = job.replace(model=models["sd15"], precision="fp16", ema=True, lr_schedule="linear", steps=3, preview_every=1)
    dtypes = spy(
        monkeypatch, Trainer, "update", lambda self, _: {(p.requires_grad, p.dtype) for p in self.model.parameters()}
    )
    scaler = torch.amp.GradScaler
    norms = spy(monkeypatch, Trainer, "clip", lambda self, norm: norm.item())
    log = Log()
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **options: scaler(*args, init_scale=2.0**28, **options))
    overflowed = train(job, log)
    assert not math.isfinite(norms[0])
    assert [step.learning_rate / job.learning_rate for step in log.of(events.Step)] == pytest.approx([1, 2 / 3, 1 / 3])
    assert dtypes == [{(True, torch.float32), (False, torch.float16)}] * 3
    monkeypatch.setattr(torch.amp, "GradScaler", scaler)
    assert distance(overflowed, train(job, output="calm")) < 0.1


def poison(monkeypatch, calls):
    forward = TrainingModel.forward
    count = iter(range(1, 1000))

    def poisoned(self, batch):
        return forward(self, replace(batch, noise=batch.noise * math.nan) if next(count) in calls else batch)

    monkeypatch.setattr(TrainingModel, "forward", poisoned)


def test_one_bad_loss_is_passed_over(job, monkeypatch):
    poison(monkeypatch, {2})
    run = train(job)
    assert run.step == 4
    assert learned(run).isfinite().all()


def test_repeated_bad_losses_stop_the_run_and_export_nothing(job, monkeypatch):
    poison(monkeypatch, range(3, 1000))
    with refused("diverged", "step 3", "learning_rate", kind=TrainingError):
        train(job, steps=20, checkpoint_every=1)
    run = nbtrain.Run(job.output)
    assert (run.steps, run.record.status, list(run.path.glob("*.safetensors"))) == ([1, 2], "failed", [])


def test_a_vae_that_overflows_in_fp16_runs_in_fp32(job, models, tmp_path):
    log = Log()
    run = train(
        job, log, model=tiny.overflow_vae(models["sd15"], tmp_path / "hot"), precision="fp16", steps=1, preview_every=1
    )
    assert "vae_in_fp32" in log.codes
    assert learned(run).isfinite().all()
    assert "fault" not in run.previews[0].info
    assert (
        train(job, model=models["sdxl"], precision="fp16", steps=1, output="xl").record.plan["vae_precision"] == "fp32"
    )


@pytest.mark.parametrize("settings", [{}, {"train_text_encoder": True, "ema": True}])
def test_previews_change_nothing_and_show_what_the_file_gives(job, settings):
    log = Log()
    again = Log()
    watched = train(job, log, preview_every=2, checkpoint_every=1, **settings)
    assert identical(watched, train(job, output="unwatched", **settings))
    assert [event.step for event in log.of(events.Preview)] == [2, 4]
    assert pixel_gap(watched.previews[-1], watched.sample(job.prompt, 1, on_event=Log())[0]) <= 1
    assert pixel_gap(watched.previews[-1], watched.sample(job.prompt, 1, base=True, on_event=Log())[0]) > 1
    train(job, again, output="again", preview_every=4, **settings)
    assert again.of(events.Validation) == log.of(events.Validation)[-1:]


def test_a_failed_preview_only_warns(job, monkeypatch):
    def decode(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(StableDiffusion, "decode", decode)
    log = Log()
    assert train(job, log, preview_every=2).finished
    assert log.codes.count("preview_failed") == 2

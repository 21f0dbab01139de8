"""The tuned step gives the gradients of plain peft, with fewer operators."""

import copy
from dataclasses import replace

import peft
import pytest
import torch
from support import tiny
from support.helpers import Log, distance, refused, train

from nbtrain import Job, events, plan
from nbtrain.loras.shapes import shapes_for
from nbtrain.models.base import LoraShape
from nbtrain.models.describe import describe
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import ModelJob
from nbtrain.tasks import Channel
from nbtrain.worker.adapters import lora
from nbtrain.worker.adapters.weights import trainable
from nbtrain.worker.context import Context
from nbtrain.worker.families import open_family
from nbtrain.worker.families.sd import StableDiffusion
from nbtrain.worker.families.values import Conditioning
from nbtrain.worker.processes import Processes
from nbtrain.worker.profiling.operators import OperatorCount
from nbtrain.worker.training.batches import Batch
from nbtrain.worker.training.loop import Loop
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.saver import Saver


def midway(folder, precision="fp32", checkpointing=0.0, side=32, **settings):
    """A model whose adapters have moved, and a batch of two."""
    job = ModelJob(model=folder, alpha=3, train_text_encoder=True, **settings)
    setup = Setup(side, precision=precision, gradient_checkpointing=checkpointing)
    context = Context(job, setup, open_family(describe(job)), Processes(setup), Channel(print))
    model = TrainingModel(context, context.load)
    torch.manual_seed(0)
    for weight in model.trainable.values():
        weight.data += 0.05 * torch.randn_like(weight)
    latents, noise = torch.randn(2, 2, *context.family.base.latent_shape(side, side))
    tokens = context.family.tokenize(["a sks ball", "a ball"])
    return model, Batch(
        latents, noise, torch.tensor([0.3, 0.8]), torch.ones(2), Conditioning(tokens, torch.full((2, 6), 32.0))
    )


def plain_peft(model):
    """Stock modules with the same adapters, and a function for their loss."""
    job = model.context.job
    family = model.context.family
    dtype = model.context.dtype
    pipe = tiny.stock(job.model)
    parts = torch.nn.ModuleDict()
    for part in model.parts:
        module = torch.nn.Module.to(copy.deepcopy(getattr(pipe, part)), dtype)
        paths = [name.partition(".")[2] for name in shapes_for(job, family.base) if name.startswith(f"{part}.")]
        config = peft.LoraConfig(r=job.rank, lora_alpha=job.alpha, target_modules=paths, use_dora=job.dora)
        parts[part] = peft.inject_adapter_in_model(config, module)
    weights = {name.replace(".default", ""): weight for name, weight in trainable(parts).items()}
    for name, weight in weights.items():
        weight.data = model.trainable[name].detach().clone()

    def loss(batch):
        noised = family.add_noise(batch.latents, batch.noise, batch.levels)
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            text = family.encode_text(parts, batch.conditioning.text)
            prediction = family.predict(
                parts["unet"], noised.latents, noised.timesteps, replace(batch.conditioning, text=text)
            )
        return (prediction.float() - noised.target).square().mean((1, 2, 3)).sum()

    return weights, loss


def gradient(weights):
    return torch.cat(
        [(weight.grad if weight.grad is not None else 0 * weight).flatten() for weight in weights.values()]
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sd15", {}),
        ("sd15", {"side": 36}),  # an odd size inside the UNet
        ("sd15", {"targets": "all", "checkpointing": 1.0}),
        ("sd21", {"targets": "all", "dora": True}),
        ("sdxl", {"targets": "attention_ff", "checkpointing": 0.5}),
        ("sd15", {"precision": "fp16"}),
        ("sdxl", {"precision": "fp16", "dora": True, "checkpointing": 1.0}),
    ],
)
def test_the_gradients_are_plain_pefts(models, name, settings):
    model, batch = midway(models[name], **settings)
    weights, loss = plain_peft(model)
    (1024 * model(batch)).backward()
    (1024 * loss(batch)).backward()
    ours = gradient(model.trainable)
    theirs = gradient(weights)
    assert (ours - theirs).norm() < (1e-2 if "precision" in settings else 1e-5) * theirs.norm()


def test_a_step_has_fewer_launches_and_flops_than_plain_peft(models):
    model, batch = midway(models["sd15"], "fp16")
    _, loss = plain_peft(model)
    with OperatorCount() as ours:
        model(batch).backward()
    with OperatorCount() as theirs:
        loss(batch).backward()
    assert ours.launches.total() < 0.7 * theirs.launches.total()
    assert 0.7 * theirs.flops < ours.flops < theirs.flops


def test_the_loop_waits_for_the_device_once_a_step(inline, job, models, monkeypatch):
    reads = []
    tolist = torch.Tensor.tolist
    run = Loop.run
    count = OperatorCount()

    def watched(self):
        with count:
            run(self)

    monkeypatch.setattr(Loop, "run", watched)
    monkeypatch.setattr(Saver, "save_or_wait", lambda self: None)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(1) or tolist(self))
    monkeypatch.setattr(torch.amp.GradScaler, "__init__", scaler_that_never_overflows())
    train(job, model=models["sd15"], precision="fp16", steps=3, ema=True, class_prompt="a ball", min_snr_gamma=5)
    assert (count.waits, len(reads)) == (0, 3)


def scaler_that_never_overflows():
    original = torch.amp.GradScaler.__init__
    return lambda self, *arguments, **options: original(self, *arguments, init_scale=64.0, **options)


@pytest.mark.slow
def test_a_job_goes_on_without_compiling_where_that_fails(job, models, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    run = train(job, log := Log(), model=models["sd15"], compile=True, steps=1)
    assert "torch.compile" in log.text_of("feature")
    assert (run.finished, run.record.plan["compile"]) == (True, False)


def test_compiling_is_left_off_on_a_t4():
    job = Job(model="sd15", images="a", output="b", compile=True)
    assert [plan(job, gpu).setup.compile for gpu in ("T4", "L4")] == [False, True]


@pytest.mark.slow
def test_compiled_blocks_learn_the_same(inline, job, models):
    job = job.replace(model=models["flux2-klein"], learning_rate=1e-4, gradient_checkpointing=0.5)
    compiled = train(job, log := Log(), compile=True, output="compiled")
    assert (compiled.record.plan["compile"], log.codes) == (True, ["training_set"])
    assert 0 < distance(train(job), compiled) < 0.01


def test_the_teacher_is_the_base_so_class_images_start_without_loss(inline, job, monkeypatch):
    job = job.replace(steps=3, train_text_encoder=True)
    logs = [Log(), Log()]
    train(job, logs[0])
    train(job, logs[1], output="taught", class_prompt="a photo of ball", prior_teacher=True)
    alone, taught = ([step.loss for step in log.of(events.Step)] for log in logs)
    assert taught[0] == pytest.approx(alone[0], rel=1e-5)
    assert taught[1] > alone[1] * (1 + 1e-4)
    assert Job(model="sd15", images="a", output="b", prior_teacher=True).num_class_images == 16
    with refused("invalid_setting", 'method = "lora"', setting="prior_teacher"):
        job.replace(method="full", prior_teacher=True)


def test_partly_guided_class_images_cost_less_and_are_cached_apart(inline, job, monkeypatch):
    rows = []
    predict = StableDiffusion.predict
    monkeypatch.setattr(StableDiffusion, "predict", lambda *given: rows.append(len(given[2])) or predict(*given))
    job = job.replace(class_prompt="a photo of ball", sample_steps=4, steps=1)
    train(job)
    assert train(job, output="half", class_guided_share=0.5).class_images == {"generated": 3, "reused": 0}
    assert rows == [16, 16, 16, 16, 2, 16, 16, 8, 8, 2]


def test_layers_of_different_ranks_have_pefts_gradients():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3, stride=2, padding=1), torch.nn.Linear(4, 5), torch.nn.Linear(5, 6)
    )
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=["0", "1", "2"], rank_pattern={"0": 1, "2": 4}, alpha_pattern={"2": 16}
    )
    theirs = peft.inject_adapter_in_model(config, copy.deepcopy(ours.requires_grad_(False)))
    lora.attach(ours, {"0": LoraShape(1, 3), "1": LoraShape(2, 3), "2": LoraShape(4, 16)})
    for one, other in zip(trainable(ours).values(), trainable(theirs).values(), strict=True):
        one.data = other.data.normal_()
    lora.LoraSwitch(ours, torch.float32).switch_on()
    inputs = torch.randn(2, 3, 8, 8)
    for model in (ours, theirs):
        model(inputs).square().mean().backward()
    torch.testing.assert_close(gradient(trainable(ours)), gradient(trainable(theirs)), rtol=1e-4, atol=1e-4)

"""A full fine-tune that updates each weight during the backward pass."""

import math
from pathlib import Path

import pytest
import torch
from support.helpers import Log, identical, learned, refused, train

import nbtrain
from nbtrain import Job, events
from nbtrain.mirroring import transfer
from nbtrain.practice import judge, world
from nbtrain.runs import checkpoints
from nbtrain.settings.job import ModelJob
from nbtrain.worker.optimizers.adafactor import Adafactor
from nbtrain.worker.training.model import TrainingModel

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def job(job, models):
    return job.replace(model=models["sdxl"], method="full", optimizer="adafactor", learning_rate=1e-4)


def stepped(gradients, **options):
    weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = Adafactor([weight], lr=1.0)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.update(optimizer.param_groups[0], weight, **options)
    return weight.detach()


@pytest.mark.parametrize("shape", [(6, 9), (7,)])
def test_the_updates_are_those_of_torchs_adafactor(shape):
    gradients = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    weight = torch.nn.Parameter(torch.zeros(shape))
    stock = torch.optim.Adafactor([weight], lr=1e-3, eps=(1e-15, 1.0))  # so its rate is not scaled by the weight's size
    for gradient in gradients:
        weight.grad = gradient.clone()
        stock.step()
    torch.testing.assert_close(stepped(gradients), weight.detach() * 1e3)
    assert stepped(gradients * 1024, loss_scale=1024.0).equal(stepped(gradients))


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_leaves_no_trace(bad):
    first, spoilt, last = torch.randn(3, 4, 3, 2, 2)
    spoilt[0, 0, 0, 0] = bad
    assert stepped([spoilt, first, spoilt, last]).equal(stepped([first, last]))


def test_a_spike_is_clipped_and_zeros_stay_zeros():
    calm = list(torch.randn(20, 8, 8) / 100)
    jump = stepped([*calm, torch.randn(8, 8) * 1e9], max_norm=1.0) - stepped(calm, max_norm=1.0)
    assert jump.square().mean().sqrt() == pytest.approx(1, abs=1e-4)
    assert not stepped([torch.zeros(3, 3)]).any()


def test_no_two_layers_gradients_exist_together(job, monkeypatch):
    held = []
    update = Adafactor.update

    def counted(self, group, *arguments):
        held.append(sum(weight.grad is not None for weight in group["params"]))
        return update(self, group, *arguments)

    monkeypatch.setattr(Adafactor, "update", counted)
    train(job, steps=1)
    assert set(held[-200:]) == {1}  # the first are of the check at the start


@pytest.mark.parametrize("settings", [{"precision": "fp16", "ema": True}, {"train_text_encoder": True}])
@pytest.mark.slow
def test_it_resumes_exactly_whatever_is_checkpointed(job, settings):
    job = job.replace(class_prompt="a ball", num_class_images=2, steps=3, **settings)
    whole = train(job, gradient_checkpointing=False)
    train(job, Log(at_step=1), output="broken", gradient_checkpointing=True)
    assert identical(whole, train(job, output="broken"))
    assert learned(whole).isfinite().all()
    assert learned(whole).any()


def test_after_an_overflow_the_spoilt_layers_learn_at_a_lower_scale(job, monkeypatch):
    forward = TrainingModel.forward
    scales = []

    def steep(self, batch):
        """What comes before the middle of the UNet overflows until the scale has fallen twice."""

        def spoil(_block, _inputs, output):
            output.register_hook(lambda gradient: gradient * (math.inf if scales[-1] > 2**14 else 1))

        with self.denoiser.mid_block.register_forward_hook(spoil):
            loss = forward(self, batch)
        loss.register_hook(lambda scale: scales.append(float(scale)))
        return loss

    monkeypatch.setattr(TrainingModel, "forward", steep)
    run = train(job, precision="fp16", steps=1)
    assert scales[:3] == [2**16, 2**15, 2**14]
    assert learned(run).isfinite().all()
    assert (learned(run) != 0).float().mean() > 0.8


def test_a_failure_inside_a_step_saves_no_half_updated_weights(job, monkeypatch):
    update = Adafactor.update
    log = Log()
    calls = []

    def failing(self, *arguments):
        calls.extend(log.of(events.Step)[1:])
        if len(calls) == 20:
            raise RuntimeError("the card fell off the bus")
        return update(self, *arguments)

    with monkeypatch.context() as patched, pytest.raises(nbtrain.TrainingError):
        patched.setattr(Adafactor, "update", failing)
        train(job, log, output="failed")
    assert not log.of(events.Saved)
    assert identical(train(job), train(job, output="failed"))


@pytest.mark.parametrize(
    ("settings", "value"),
    [
        ({"micro_batch": 2}, "micro_batch"),
        ({"processes": 2}, "processes"),
    ],
)
def test_what_it_cannot_do_is_refused(job, settings, value):
    with refused("invalid_setting", value, setting="optimizer"):
        job.replace(**settings)


@pytest.mark.parametrize(("model", "card"), [("sdxl", "T4"), ("sd15", 6)])
def test_the_planner_proposes_it_and_never_chooses_it(model, card):
    job = ModelJob(model=model, method="full", class_prompt="a dog")
    usual = nbtrain.plan(job, card)
    assert (usual.fits, usual.nearest) == (False, {"optimizer": "adafactor"})
    assert "changes what is learned" in usual.advice
    assert nbtrain.plan(usual.nearest_job, card).fits


def test_the_plan_of_full_sdxl_is_for_a_free_drive():
    plan = nbtrain.plan(
        Job(model="sdxl", method="full", optimizer="adafactor", mirror=True, images="no", output="no"), "T4"
    )
    assert plan.minutes_at_risk == 120
    assert "room there              11.2 GiB" in repr(plan)


def test_of_large_copies_the_mirror_never_holds_three_or_two_beside_the_export(job, monkeypatch):
    monkeypatch.setattr(transfer, "LARGE_COPY", 1000)
    publish = checkpoints.publish
    held = []

    def counted(run, *arguments):
        folder = publish(run, *arguments)
        held.extend([len(checkpoints.folders(run))] if run == Path(job.output) else [])
        return folder

    monkeypatch.setattr(checkpoints, "publish", counted)
    for steps in (1, 2, 3):
        run = train(job, mirror=True, steps=steps)
    assert (max(held), list(checkpoints.folders(run.path))) == (2, [3])


@pytest.mark.slow(takes_minutes=True)
def test_it_teaches_the_practice_model_its_subject():
    settings = {"method": "full", "optimizer": "adafactor", "learning_rate": 8e-4, "lr_schedule": "constant"}
    run = train(nbtrain.practice_job(), steps=200, batch_size=1, preview_every=0, **settings)
    subject, others = (
        sum(judge.shows(picture, world.SUBJECTS[0]) for picture in run.sample(prompt, 16, on_event=Log()))
        for prompt in (run.job.prompt, run.job.class_prompt)
    )
    assert subject >= 12 and others <= 4

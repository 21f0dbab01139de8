"""Whole jobs on a simulated card, and the mistakes that it catches."""

import gc

import pytest
import torch
from support.card_jobs import each_job
from support.helpers import Log, distance, identical, pixel_gap, train

import nbtrain
from nbtrain import TrainingError, events
from nbtrain.worker import meter
from nbtrain.worker.families import flow
from nbtrain.worker.families.sd import StableDiffusion


@pytest.fixture
def job(job):
    return job.replace(class_prompt="a ball", num_class_images=2, steps=3, learning_rate=1e-4)


@pytest.mark.slow
@each_job
def test_a_whole_job_with_a_resume_samples_and_a_recovery(card, job, models, name, settings):
    job = job.replace(model=models[name], batch_size=2, preview_every=3, **settings)
    log = Log()
    whole = train(job, log)
    assert (whole.record.plan["device"], whole.record.plan["precision"], log.text.count("fail")) == ("cuda", "fp16", 0)
    assert (log.of(events.Recovered), card.slow_attention) == ([], [])
    assert distance(train(job, output="on-cpu", device="cpu", preview_every=0), whole) < 0.5

    assert train(job, Log(at_step=1), output="resumed").step == 2
    assert identical(whole, train(job, output="resumed"))

    [sample] = whole.sample(job.prompt, 1, on_event=Log())
    assert pixel_gap(sample, whole.previews[0]) <= 8
    assert "fault" not in whole.sample("a new prompt", 1, base=True, on_event=Log())[0].info
    nbtrain.release()
    gc.collect()
    assert card.live == 0

    squeezed = Log()

    def take_a_little_of_what_a_step_needs(event):
        squeezed(event)
        # A tiny model's step is smaller than the start-up check, which is therefore left in peace.
        if isinstance(event, events.Recovered):
            card.capacity = card.total
        elif isinstance(event, events.Step | events.Started) and event.step == 1:
            card.capacity = 0.98 * log.of(events.Step)[-1].peak_gib * 2**30

    recovered = train(job, take_a_little_of_what_a_step_needs, output="squeezed", preview_every=0)
    recovery = squeezed.of(events.Recovered)[0]
    assert (recovery.code, events.Stage.TRAINING.activity in recovery.text) == ("memory", True)
    again = [1] * (job.optimizer == "adafactor")  # half-updated weights are not saved
    assert [step.step for step in squeezed.of(events.Step)] == [*again, 1, 2, 3]
    assert distance(whole, recovered) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sdxl", "flux2-klein"])
def test_a_whole_job_on_an_apple_gpu(plug_in, job, models, name):
    plug_in("mps")
    job = job.replace(model=models[name], preview_every=3)
    train(job, Log(at_step=1))
    run = train(job)
    assert (run.record.plan["device"], run.resumed_from) == ("mps", 2)
    assert pixel_gap(run.previews[0], run.sample(job.prompt, 1, on_event=Log())[0]) <= 1
    assert distance(train(job, output="on-cpu", device="cpu"), run) < 0.01


@pytest.mark.slow
def test_the_safety_checker_and_a_tiled_vae_visit_the_card(card, job, models):
    run = train(job, model=models.with_checker(2), preview_every=3, vae_tiling=True, resolution=64)
    assert (run.class_images["generated"], "fault" in run.previews[0].info) == (2, False)


def test_a_table_left_on_the_host_is_caught_where_a_cpu_sees_nothing(card, job, monkeypatch):
    def on_the_host(self, timesteps, gamma):
        return torch.ones(len(timesteps))

    monkeypatch.setattr(StableDiffusion, "min_snr_weights", on_the_host)
    job = job.replace(class_prompt=None, min_snr_gamma=5, steps=1)
    assert train(job, device="cpu", output="on-cpu").finished
    with pytest.raises(TrainingError, match="same device, but found at least two devices, cuda:0 and cpu"):
        train(job)


@pytest.mark.slow
def test_positions_made_on_the_host_are_caught(card, job, models, monkeypatch):
    places = flow.patch_places
    monkeypatch.setattr("nbtrain.worker.families.flux1.patch_places", lambda latents, axes: places(latents.cpu(), axes))
    with pytest.raises(TrainingError, match="same device"):
        train(job, model=models["flux1"], quantize="nf4")


def test_the_card_behaves_as_one(card):
    with card.plugged_in():
        there = torch.ones(256, device="cuda")
        here = torch.ones(256)
        assert (str((2 * there).device), card.live, card.waits) == ("cuda:0", 1024, {})
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()
        pinned = torch.empty(256, pin_memory=True).copy_(there, non_blocking=True)
        with pytest.raises(RuntimeError, match="still writing"):
            pinned + here
        assert (there * torch.tensor(2.0)).sum().item() == (pinned + here).sum().item() == 512
        assert card.waits.total() == 1
        with meter.limited(there.device, 1e-6), pytest.raises(torch.OutOfMemoryError):
            there + 1


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_card_is_the_accelerator_on_any_build_of_torch(plug_in, kind):
    card = plug_in(kind)
    with card.plugged_in():
        assert torch.accelerator.is_available()
        assert torch.accelerator.current_accelerator().type == kind
        weight = torch.ones(4, device=kind, requires_grad=True)
        weight.sum().backward()
        torch.optim.AdamW([weight], lr=0.5, weight_decay=0).step()  # it asks the accelerator for its stream
        card.waits.clear()
        torch.accelerator.synchronize()
        assert card.waits.total() == 1
        assert weight.tolist() == pytest.approx([0.5] * 4)

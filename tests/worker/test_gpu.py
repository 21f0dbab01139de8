"""What only a real card can show. `python benchmarks/gpu_memory.py` does the same at full size."""

import pytest
from support.helpers import Log, distance, train

import nbtrain
from nbtrain import events
from nbtrain.planning import hardware

pytestmark = pytest.mark.gpu


@pytest.fixture
def job(job):
    return job.replace(class_prompt="a ball", learning_rate=1e-4, steps=6, preview_every=3)


def test_the_full_doctor_passes():
    checkup = nbtrain.doctor(full=True, on_event=Log())
    assert checkup.ok, checkup


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp16", "train_text_encoder": True},
        {"method": "full", "ema": True, "offload_optimizer": True, "offload_ema": True},
        {"method": "full", "optimizer": "paged_adamw8bit", "gradient_checkpointing": True},
    ],
    ids=str,
)
def test_the_card_learns_what_the_cpu_learns_across_a_stop(job, settings):
    log = Log()
    train(job, Log(at_step=2), **settings)
    on_card = train(job, log, **settings)
    assert (on_card.record.plan["device"], log.of(events.Recovered)) == ("cuda", [])
    assert log.of(events.Preview)
    assert distance(train(job, **settings | {"device": "cpu", "precision": "fp32", "output": "cpu"}), on_card) < 0.5


def test_the_predicted_peak_is_the_measured_one(job):
    job = job.replace(batch_size=16, resolution=256, class_prompt=None, preview_every=0)
    log = Log()
    train(job, log)
    assert nbtrain.plan(job).peak_gib == pytest.approx(log.of(events.Step)[-1].peak_gib, rel=0.15)


def test_the_limit_holds_and_no_memory_is_kept(job):
    free = hardware.probe().free_gib
    log = Log()
    job = job.replace(batch_size=32, resolution=256, class_prompt=None)
    limit = nbtrain.plan(job).peak_gib / 2
    train(job, log, memory_limit=limit)
    assert max(step.peak_gib for step in log.of(events.Step)) <= limit
    hardware.forget_readings()
    assert hardware.probe().free_gib > free - 0.2


@pytest.mark.parametrize("name", ["flux2-klein", "flux1", "z-image", "anima", "krea2"])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_transformer_learns_on_an_nf4_base_what_the_cpu_learns(job, models, name, precision):
    job = job.replace(model=models[name], quantize="nf4")
    on_card = train(job, precision=precision)
    assert on_card.sample("a new prompt", 1, on_event=Log())
    assert distance(train(job, device="cpu", output="cpu"), on_card) < 0.5


def test_two_cards(job):
    if len(hardware.nvidia_cards()) < 2:
        pytest.skip("needs two cards")
    assert distance(train(job, output="one"), train(job, processes=2)) < 0.2

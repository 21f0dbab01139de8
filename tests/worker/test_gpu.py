"""What only a real card can show. `python benchmarks/gpu_memory.py` does the same at full size."""

import pytest
from support.card_jobs import each_job
from support.helpers import Log, distance, pixel_gap, train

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


@each_job
def test_the_card_learns_what_the_cpu_learns_across_a_stop(job, models, name, settings):
    job = job.replace(model=models[name], batch_size=2, steps=3, num_class_images=2).replace(**settings)
    on_cpu = train(job, output="cpu", device="cpu", preview_every=0)
    log = Log()
    assert train(job, Log(at_step=1), precision="fp16").step >= 1
    on_card = train(job, log, precision="fp16")
    assert (on_card.record.plan["device"], log.of(events.Recovered)) == ("cuda", [])
    assert not {"preview_failed", "stock_layers"} & set(log.codes), log.text
    assert distance(on_cpu, on_card) < 0.5
    [sample] = on_card.sample(job.prompt, 1, on_event=Log())
    assert pixel_gap(sample, on_card.previews[0]) <= 8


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


@pytest.mark.parametrize(
    ("name", "precision"),
    [("flux2-klein", "fp16"), ("flux1", "fp32"), ("z-image", "fp16"), ("anima", "bf16"), ("krea2", "bf16")],
)
def test_a_transformer_learns_on_an_nf4_base_what_the_cpu_learns(job, models, name, precision):
    job = job.replace(model=models[name], quantize="nf4")
    on_card = train(job, precision=precision)
    assert on_card.sample("a new prompt", 1, on_event=Log())
    assert distance(train(job, device="cpu", output="cpu"), on_card) < 0.5


def test_a_compiled_step_learns_what_a_plain_one_learns(job):
    if hardware.probe().capability < 8:
        pytest.skip("older cards do not compile")
    log = Log()
    job = job.replace(preview_every=0, precision="fp32")
    compiled = train(job, log, compile=True)
    assert (compiled.record.plan["compile"], log.of(events.Recovered)) == (True, [])
    assert distance(train(job, output="plain"), compiled) < 0.2


def test_pairs_train_preview_and_sample(tmp_path):
    job = nbtrain.practice_pairs(tmp_path).replace(steps=4, preview_every=4, sample_steps=2, precision="fp16")
    log = Log()
    on_card = train(job, log)
    assert (len(log.of(events.Preview)), log.of(events.Recovered)) == (1, [])
    assert distance(train(job, output="cpu", device="cpu", precision="fp32", preview_every=0), on_card) < 0.5


def test_two_cards(job):
    if len(hardware.nvidia_cards()) < 2:
        pytest.skip("needs two cards")
    assert distance(train(job, output="one"), train(job, processes=2)) < 0.2

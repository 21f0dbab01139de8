"""Running out of memory all the same. On a CPU the limit counts real allocations."""

import itertools

import pytest
import torch
from support.helpers import Log, distance, identical, noise_png, refused, train, write_files

import nbtrain
from nbtrain import TrainingError, events
from nbtrain.planning.search import SetupSearch
from nbtrain.worker.training.loop import Loop
from nbtrain.worker.training.model import TrainingModel

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def job(job):
    return job.replace(batch_size=4, steps=3, class_prompt="a ball", learning_rate=1e-4)


@pytest.fixture
def overconfident(monkeypatch):
    """The planner believes in ten times the memory that the limit allows."""
    setup = SetupSearch.__post_init__

    def inflated(self):
        setup(self)
        self.budget *= 10

    monkeypatch.setattr(SetupSearch, "__post_init__", inflated)


def fail_in_backward(monkeypatch, error, when):
    forward, count = TrainingModel.forward, itertools.count(1)

    def fail(gradient):
        raise error

    def failing(self, batch):
        loss = forward(self, batch)
        if when(next(count), batch):
            loss.register_hook(fail)
        return loss

    monkeypatch.setattr(TrainingModel, "forward", failing)


def test_a_limit_is_planned_for_and_kept(job):
    limit, log = 0.6 * nbtrain.plan(job).peak_gib, Log()
    limited = train(job, log, memory_limit=limit, preview_every=3)
    assert max(step.peak_gib for step in log.of(events.Step)) <= limit
    assert (log.of(events.Recovered), len(log.of(events.Preview))) == ([], 1)
    assert distance(train(job, output="roomy"), limited) < 0.01


def test_real_exhaustion_takes_the_next_plan_with_the_same_effective_batch(job, overconfident):
    limit, log = 0.6 * nbtrain.plan(job).peak_gib, Log()
    recovered = train(job, log, memory_limit=limit)
    lines = [event.text for event in log.of(events.Recovered)]
    assert (log.of(events.Recovered)[-1].code, events.Stage.TRAINING.activity in lines[-1]) == ("memory", True)
    assert all("\n" not in line for line in lines)
    assert max(step.peak_gib for step in log.of(events.Step)) <= limit
    assert distance(train(job, output="roomy"), recovered) < 0.01


def test_exhaustion_while_making_class_images_is_recovered_from_too(job, overconfident):
    job, log = job.replace(resolution=128), Log()
    limit = 0.8 * nbtrain.plan(job).stages["class images"]
    assert len(nbtrain.cache_priors(job.replace(memory_limit=limit), log)) == 3
    assert events.Stage.CLASS_IMAGES.activity in log.text_of("memory")


def test_exhaustion_midway_loses_no_step(job, monkeypatch):
    roomy, log = train(job, output="roomy"), Log()
    fail_in_backward(monkeypatch, torch.OutOfMemoryError("CUDA out of memory."), lambda call, batch: call == 2)
    recovered = train(job, log)
    assert [step.step for step in log.of(events.Step)] == [1, 2, 3]
    assert (len(log.of(events.Recovered)), recovered.resumed_from) == (1, 0)
    assert distance(roomy, recovered) < 0.01


def test_where_no_plan_is_left_the_error_says_so(job, overconfident):
    pinned = {"micro_batch": 8, "gradient_checkpointing": False, "optimizer": "adamw", "offload_optimizer": False}
    with refused("memory", events.Stage.TRAINING.activity, kind=TrainingError):
        train(job, memory_limit=0.7 * nbtrain.plan(job).peak_gib, **pinned)


def test_a_limit_that_nothing_meets_is_refused_first(job):
    with refused("does_not_fit"):
        train(job, memory_limit=0.001)


def test_a_cudnn_failure_is_retried_as_memory_and_then_explained(job, monkeypatch):
    error = RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
    with monkeypatch.context() as patch:
        fail_in_backward(patch, error, lambda call, batch: call == 1)
        assert train(job).finished
    fail_in_backward(monkeypatch, error, lambda call, batch: True)
    log = Log()
    with refused("library", "CUDNN_STATUS_INTERNAL_ERROR", "NVIDIA", kind=TrainingError):
        train(job, log, output="broken")
    assert len(log.of(events.Recovered)) == 2


@pytest.mark.slow
def test_the_hardest_step_is_tried_first_and_leaves_no_trace(job, monkeypatch):
    write_files("wide", {"a.png": noise_png(0, (128, 64))})
    job = job.replace(images="wide", precision="bf16", ema=True)
    shapes, forward = [], TrainingModel.forward
    monkeypatch.setattr(
        TrainingModel, "forward", lambda self, batch: shapes.append(batch.latents.shape) or forward(self, batch)
    )
    tried = train(job)
    assert shapes[0] == (8, 4, 16, 16)
    assert shapes[-2:] == [(4, 4, 12, 20), (4, 4, 16, 16)]
    monkeypatch.setattr(Loop, "_try_hardest_step", lambda self: None)
    assert identical(tried, train(job, output="untried"))


def test_each_next_plan_needs_less_until_none_is_left():
    plan = nbtrain.plan(nbtrain.Job(model="sd15", method="full", images="a", output="b", class_prompt="a dog"), "T4")
    peaks = []
    while plan:
        peaks.append(plan.peak_gib)
        plan = plan.after_running_out("training")
    assert peaks == sorted(set(peaks), reverse=True)
    assert 2 < len(peaks) < 7

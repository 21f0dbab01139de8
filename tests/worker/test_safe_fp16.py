"""A large transformer in fp16 gets fp32's gradients, in the fastest mode that can give them."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import tiny, tiny_flux
from support.helpers import Log, distance, identical, pixel_gap, train
from torch.utils._python_dispatch import TorchDispatchMode

from nbtrain import events
from nbtrain.kernel import local
from nbtrain.models.describe import describe
from nbtrain.planning import hardware, search
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import ModelJob
from nbtrain.tasks import Channel
from nbtrain.worker.context import Context
from nbtrain.worker.families import open_family
from nbtrain.worker.processes import Processes
from nbtrain.worker.profiling import dummy_inputs
from nbtrain.worker.profiling.operators import operator_flops
from nbtrain.worker.profiling.trace import FakeJob
from nbtrain.worker.training import agreement
from nbtrain.worker.training.model import TrainingModel

pytestmark = pytest.mark.usefixtures("inline")
every_family = pytest.mark.parametrize("name", tiny.TRANSFORMERS)
# Where each model is reported to leave fp16's range: the ends of its layers' names, with the factor for each.
HOT = {
    "flux1": {"ff_context.net.2.weight": 1e7, "1.proj_out.weight": 1e7},
    "flux2-klein": {"ff_context.linear_out.weight": 1e7, "single_transformer_blocks.1.attn.to_out.weight": 1e7},
    "z-image": {"w3.weight": 1e3, "w2.weight": 1e4, "to_v.weight": 1e6},
    "anima": {"ff.net.2.weight": 1e7, "to_v.weight": 1e6},
    "krea2": {"ff.up.weight": 1e6, "to_v.weight": 1e6},
    "qwen-image-2.1": {"img_mlp.proj.weight": 1e7, "to_v.weight": 1e6},
    "flux3-klein": {"ff.linear_out.weight": 1e7, "to_v.weight": 1e6},
}


@pytest.fixture
def job(job, models, name):
    return job.replace(model=models[name], steps=2, learning_rate=1e-2, num_class_images=2)


@pytest.fixture
def hot(job, name, tmp_path):
    return job.replace(model=tiny_flux.scaled(job.model, tmp_path / "hot", "transformer", HOT[name]))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.flops = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if flops := operator_flops(func, args, kwargs or {}, result):
            self.flops[args[1].dtype] += flops
        return result


def loaded(job, mode, **setup):
    """With adapters that are not zero, so that both of their matrices get a gradient, and a batch of two."""
    base = describe(job)
    setup = Setup(64, quantize=job.quantize.replace("auto", "none"), **setup).in_mode(mode)
    context = Context(job, setup, open_family(base, job), Processes(setup), Channel(Log()))
    model = TrainingModel(context, context.load)
    shapes = FakeJob(job, base, setup).text_shapes
    torch.manual_seed(0)
    for key, weight in model.trainable.items():
        if "lora_B" in key:
            weight.data.normal_(std=0.02)

    def batch():
        torch.manual_seed(0)
        return dummy_inputs.batch(model.context, 2, shapes)

    return model, batch


def gap(found, expected):
    return float((found - expected).norm() / expected.norm())


def moves(log):
    return [event.text for event in log.of(events.Recovered)]


@every_family
@pytest.mark.parametrize("settings", [{}, {"targets": "all", "quantize": "nf4", "dora": True}])
def test_with_activations_of_a_million_the_mixed_gradient_is_fp32s(hot, settings):
    job = hot.replace(**settings)
    peaks = []
    exact, batch = loaded(job, "fp32")
    for layer in exact.denoiser.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: peaks.append(float(output.detach().abs().max())))
    expected = agreement.gradient(exact, batch())
    mixed, batch = loaded(job, "mixed", gradient_checkpointing=0.5)
    with Watch() as watch:
        found = agreement.gradient(mixed, batch())
    assert max(peaks) > 1e6
    assert gap(found, expected) < 0.02
    assert watch.flops[torch.float16] > 0.95 * watch.flops.total()


@pytest.mark.parametrize(("name", "mode"), [("flux2-klein", "fp16"), ("krea2", "fp16"), ("z-image", "mixed")])
def test_the_comparison_is_with_real_fp32_and_leaves_the_model_as_it_was(job, mode):
    (model, batch) = loaded(job, mode)
    (exact, exact_batch) = loaded(job, "fp32")
    before = agreement.gradient(model, batch(), 1024)
    with agreement.in_fp32(model), Watch() as watch:
        reference = agreement.gradient(model, batch())
    assert list(watch.flops) == [torch.float32]
    assert gap(reference, agreement.gradient(exact, exact_batch())) < 0.005
    assert agreement.gradient(model, batch(), 1024).equal(before)


@every_family
@pytest.mark.slow
def test_an_ordinary_model_stays_in_its_first_mode_and_reads_text_in_fp32(job, name, tmp_path):
    part = "text_encoder_2" if name == "flux1" else "text_encoder"
    factors = {("wi_1.weight", "up_proj.weight"): 1e6, ("wo.weight", "down_proj.weight"): 1e-6}
    job = job.replace(model=tiny_flux.scaled(job.model, tmp_path / "hot", part, factors))
    log = Log()
    half = train(job, log, precision="fp16", preview_every=2)
    assert (half.record.plan["precision"], half.record.plan["text_precision"]) == ("fp16", "fp32")
    assert log.codes == ["training_set"]
    assert half.record.plan["mixed_fp16"] == (name != "flux2-klein")
    assert distance(train(job, output="full"), half) < 0.3


@every_family
@pytest.mark.slow
def test_a_hot_model_learns_what_fp32_learns_and_resumes_exactly(hot, name):
    job = hot.replace(precision="fp16", steps=3)
    log = Log()
    later = Log()
    run = train(job, log)
    assert (run.record.plan["precision"], run.record.plan["mixed_fp16"]) == ("fp16", True)
    assert len(moves(log)) == (name == "flux2-klein")
    assert distance(train(job, output="full", precision="fp32"), run) < 0.3
    train(job, Log(at_step=1), output="broken")
    assert identical(run, train(job, later, output="broken"))
    assert not moves(later)
    assert events.Progress(events.Stage.CHECKING_PRECISION) not in later


@pytest.mark.parametrize("name", ["flux2-klein"])
class TestClipping:
    """Its blocks clip a sum that has left the range, so every value stays finite."""

    @pytest.fixture
    def clipped(self, job, tmp_path):
        factors = {"ff_context.linear_out.weight": 3e3, "ff_context.linear_in.weight": 100}
        return job.replace(model=tiny_flux.scaled(job.model, tmp_path / "hot", "transformer", factors))

    @pytest.mark.parametrize("class_prompt", [None, "a ball"])
    def test_it_is_met_before_any_work(self, clipped, class_prompt):
        run = train(clipped, log := Log(), precision="fp16", class_prompt=class_prompt)
        [move] = log.of(events.Recovered)
        assert (move.code, run.record.plan["mixed_fp16"], run.record.plan["overflowed"]) == ("overflow", True, False)
        assert not [event for event in log[: log.index(move)] if isinstance(event, events.Step | events.ClassImages)]
        assert distance(train(clipped, output="full", class_prompt=class_prompt), run) < 0.3

    def test_it_is_met_in_sampling(self, clipped, monkeypatch):
        run = train(clipped, steps=1)
        log = Log()
        [exact] = run.sample("a new prompt", 1, on_event=Log())
        monkeypatch.setattr(search, "usual_precision", lambda hardware: "fp16")
        [picture] = run.sample("a new prompt", 1, on_event=log)
        assert len(moves(log)) == 1
        assert pixel_gap(picture, exact) <= 3


@pytest.mark.parametrize("name", ["flux2-klein"])
def test_weights_too_small_for_fp16_call_for_the_mixed_mode(job, tmp_path):
    factors = {"ff.linear_in.weight": 100, "ff.linear_out.weight": 1e-7}
    job = job.replace(model=tiny_flux.scaled(job.model, tmp_path / "faint", "transformer", factors))
    assert train(job, precision="fp16").record.plan["mixed_fp16"]


@pytest.mark.parametrize("name", ["flux2-klein"])
def test_a_model_that_no_fp16_gets_right_ends_in_fp32(job, tmp_path):
    """With scores this large, fp16's rounding decides which token is attended to."""
    factors = {("norm_q.weight", "norm_k.weight"): 40}
    job = job.replace(model=tiny_flux.scaled(job.model, tmp_path / "sharp", "transformer", factors), precision="fp16")
    run = train(job, log := Log())
    later = Log()
    assert len(moves(log)) == 2
    assert (log.of(events.Recovered)[1].code, run.record.plan["overflowed"]) == ("imprecise", True)
    assert identical(run, train(job, output="safe", precision="fp32"))
    assert (train(job, later, steps=3).step, moves(later)) == (3, [])


@pytest.mark.parametrize("name", ["flux2-klein", "sd15"])
def test_a_loss_scale_that_sinks_is_noticed(job, name, monkeypatch):
    forward = TrainingModel.forward
    log = Log(at_step=1, action=lambda: monkeypatch.setattr(TrainingModel, "forward", steep))

    def steep(self, batch):
        loss = forward(self, batch)
        if loss.requires_grad:
            loss.register_hook(lambda scale: torch.where(scale > 16, math.inf, scale))
        return loss

    run = train(job, log, precision="fp16", steps=3)
    assert (run.step, run.record.plan["mixed_fp16"]) == (3, name != "sd15")
    assert log.codes.count("low_loss_scale") == (name == "sd15")


@pytest.mark.parametrize("name", ["flux1"])
def test_without_room_for_the_comparison_the_job_goes_on(job, monkeypatch):
    def full(model):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(agreement, "in_fp32", full)
    assert train(job, log := Log(), precision="fp16").finished
    assert "precision_not_compared" in log.codes


def test_the_plans_time_follows_the_mode():
    job = ModelJob(model="flux2-klein")
    t4 = hardware.named("T4")
    cards = [replace(t4, broken=frozenset(failed)) for failed in ([], [hardware.PLAIN_FP16], ["fp16"])]
    plans = [local.make_plan(job, describe(job), card, Log()) for card in cards]
    assert [plan.setup.mode for plan in plans] == ["fp16", "mixed", "fp32"]
    assert plans[0].minutes < plans[1].minutes < plans[2].minutes
    assert all(plan.fits for plan in plans)

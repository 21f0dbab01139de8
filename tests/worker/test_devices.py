"""What goes wrong only on real hardware, met on the simulated card or in a trace."""

import os
from dataclasses import replace

import pytest
import torch
from support.helpers import Log, identical, refused, train
from torch.nn.attention import SDPBackend, sdpa_kernel

import nbtrain
from nbtrain import Run, TrainingError, events
from nbtrain.models.describe import describe
from nbtrain.planning import hardware
from nbtrain.planning.hardware import PAGING
from nbtrain.settings.job import ModelJob
from nbtrain.worker import devices, meter
from nbtrain.worker.patches import attention
from nbtrain.worker.profiling.trace import trace_step


def waits_in_the_last_step(card, job):
    seen = []

    def note(event):
        if isinstance(event, events.Step):
            seen.append(card.waits.copy())

    train(job, note, steps=2)
    return seen[1] - seen[0]


def test_no_kernel_is_fetched_from_the_hub(card, job, hub, monkeypatch):
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(
        "transformers.modeling_utils.kernelize", lambda *given, **more: asked.append(given), raising=False
    )
    assert train(job, steps=1).sample("a ball", 1, on_event=Log())
    assert (asked, hub.downloads, os.environ["USE_HUB_KERNELS"]) == ([], [], "NO")


def test_an_apple_gpu_is_never_handed_memory_that_is_about_to_be_freed(plug_in, job, monkeypatch):
    plug_in("mps")
    run = train(job, steps=2)
    assert (run.record.plan["device"], run.finished) == ("mps", True)
    monkeypatch.setattr(meter, "to_device", lambda tensor, device: tensor.clone().to(device, non_blocking=True))
    assert not train(job, steps=2, output="careless").finished


@pytest.mark.parametrize(("kind", "precision"), [("mps", "auto"), ("cuda", "bf16")])
def test_attention_without_a_lean_kernel_goes_in_slices(plug_in, job, monkeypatch, kind, precision):
    card = plug_in(kind)
    monkeypatch.setattr(attention, "ATTENTION_SLICE", 4000)
    assert train(job, steps=1, precision=precision).finished
    # The start-up check's tiny step is not sliced.
    assert 0 < max(card.slow_attention[-50:]) <= 4000


def test_slices_give_stock_attention_and_its_gradients(monkeypatch):
    monkeypatch.setattr(attention, "ATTENTION_SLICE", 300)
    inputs = torch.randn(3, 2, 2, 30, 8, requires_grad=True)
    masks = torch.rand(2, 1, 1, 30) > 0.2, torch.rand(2, 1, 30, 30) > 0.2

    def results(options):
        output = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    for options in ({}, {"scale": 0.1}, {"is_causal": True}, *({"attn_mask": mask} for mask in masks)):
        with attention.sliced_attention():
            ours = results(options)
        torch.testing.assert_close(ours, results(options))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sd15", "sdxl"])
def test_the_plan_for_an_apple_gpu_holds_under_its_attention(monkeypatch, model):
    monkeypatch.setattr(hardware, "has_apple_gpu", lambda: True)
    job = ModelJob(model=model, class_prompt="a dog", gradient_checkpointing=model == "sdxl")
    plan = nbtrain.plan(job)
    with sdpa_kernel(SDPBackend.MATH):
        sliced = trace_step(job, describe(job), plan.setup)
        unsliced = trace_step(job, describe(job), replace(plan.setup, sliced_attention=False))
    print(f"planned {plan.peak_gib:.2f}, traced {sliced:.2f}, without slices {unsliced:.2f} GiB")
    assert plan.setup.device == "mps"
    assert -0.03 <= plan.peak_gib / sliced - 1 <= 0.1
    assert unsliced > 1.1 * plan.peak_gib


@pytest.mark.parametrize(
    "settings",
    [
        {"class_prompt": "a ball", "ema": True, "min_snr_gamma": 5},
        {"optimizer": "adamw8bit", "rank": 64},
        {"optimizer": "adamw8bit", "rank": 64, "ema": True, "offload_optimizer": True, "offload_ema": True},
        pytest.param({"method": "full", "optimizer": "adamw", "offload_optimizer": True}, marks=pytest.mark.slow),
        pytest.param({"method": "full", "optimizer": "paged_adamw8bit"}, marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_a_step_waits_for_the_card_once(card, job, settings):
    assert waits_in_the_last_step(card, job.replace(**settings)) == {"tolist in loop.py": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sdxl", "flux2-klein", "flux1"])
def test_so_does_every_familys(card, job, models, name):
    job = job.replace(model=models[name], quantize="nf4")
    assert waits_in_the_last_step(card, job) == {"tolist in loop.py": 1}


@pytest.mark.parametrize("can_pin", [True, False])
def test_offloaded_tensors_keep_their_values_in_any_number_of_pieces(card, monkeypatch, can_pin):
    monkeypatch.setattr(devices, "_PIECE_BYTES", 1024)
    values = {"a": torch.randn(33, 7), "b": torch.arange(255, dtype=torch.uint8), "c": torch.randn(999)}
    empty = torch.empty

    def without_pinning(*arguments, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*arguments, **options)

    monkeypatch.setattr(torch, "empty", empty if can_pin else without_pinning)
    with card.plugged_in():
        offloaded = devices.Offloaded({name: value.to("cuda") for name, value in values.items()}, card.device)
        card.waits.clear()
        with offloaded.on_device() as there:
            there["c"] += 1
        assert (card.live, bool(card.waits)) == (0, not can_pin)
        card.capacity = 0
        found = offloaded.read()
    torch.testing.assert_close(found, values | {"c": values["c"] + 1}, rtol=0, atol=0)


def test_8_bit_adamw_without_waits_is_bitsandbytes_own(inline, job, monkeypatch):
    import bitsandbytes

    job = job.replace(optimizer="adamw8bit", rank=64)
    ours = train(job)
    monkeypatch.setattr("nbtrain.worker.optimizers.eight_bit.AdamW8bit", bitsandbytes.optim.AdamW8bit)
    assert identical(ours, train(job, output="stock"))


def test_paging_is_tried_before_any_work_and_dropped_alone_if_it_fails(card, job, monkeypatch):
    class Refusing(list):
        def append(self, shape):
            raise RuntimeError("cudaMallocManaged: operation not supported")

    card.paged = Refusing()
    # These adapters are too small to page, so only the start-up check can meet the fault.
    run = train(job, log := Log(), optimizer="paged_adamw8bit", steps=1)
    [recovery] = log.of(events.Recovered)
    assert (recovery.code, PAGING in recovery.text) == ("feature", True)
    assert (run.record.plan["optimizer"], Log.of(log[: log.index(recovery)], events.Started)) == ("adamw8bit", [])


def test_sampling_keeps_to_the_memory_limit_on_a_card(card, job):
    run = train(job, steps=1, memory_limit=2)
    shares = []
    run.sample("a ball", 1, on_event=lambda event: isinstance(event, events.Progress) and shares.append(card.share))
    assert (set(shares), card.share) == ({2 * 2**30 / card.total}, 1)


def test_sampling_keeps_to_the_memory_limit_on_a_cpu_unless_it_is_lifted(inline, job):
    run = train(job, steps=1, memory_limit=0.03)
    assert len(run.sample("a ball", 8, on_event=Log())) == 8
    with refused("memory", "0.03 GiB", 'memory_limit="auto"', kind=TrainingError):
        run.sample("a ball", 1, size=512, steps=1, on_event=Log())
    assert Run(run.path, memory_limit="auto").sample("a ball", 1, size=512, steps=1, on_event=Log())


@pytest.mark.slow
def test_paged_state_is_saved_and_restored(card, job):
    job = job.replace(method="full", optimizer="paged_adamw8bit", steps=2)
    whole = train(job, output="whole")
    assert any(len(shape) == 4 for shape in card.paged)
    train(job, steps=1)
    assert identical(whole, train(job))


def test_a_preview_that_fills_the_card_leaves_the_trained_weights_alone(card, job, monkeypatch):
    def fill_the_card(*arguments):
        card.capacity = 0
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def free_it(event):
        if isinstance(event, events.Notice):
            card.capacity = card.total

    job = job.replace(ema=True, offload_ema=True, steps=2)
    unwatched = train(job, output="unwatched")
    monkeypatch.setattr("nbtrain.worker.training.previews.validation_loss", fill_the_card)
    assert identical(train(job, free_it, preview_every=1), unwatched)

"""A patch that no longer equals stock is left out before it can change a result."""

import pytest
import torch
from diffusers.models.activations import GEGLU
from diffusers.models.upsampling import Upsample2D
from support.helpers import Log, identical, pixel_gap, train

from nbtrain.worker.devices import DTYPES, HOST
from nbtrain.worker.families.sd import StableDiffusion
from nbtrain.worker.patches import attention, swiglu
from nbtrain.worker.patches.patch import Patch


@pytest.fixture
def remembered_patch_faults():
    """These tests change diffusers, so every job has to check the patches again."""
    return Patch.fault


def gate_with_the_halves_swapped(monkeypatch):
    def forward(self, states):
        gate, values = self.proj(states).chunk(2, dim=-1)
        return values * self.gelu(gate)

    monkeypatch.setattr(GEGLU, "forward", forward)


def upsample_smoothly(monkeypatch):
    def forward(self, states, output_size=None):
        return self.conv(torch.nn.functional.interpolate(states, scale_factor=2, mode="bilinear"))

    monkeypatch.setattr(Upsample2D, "forward", forward)


def call_upsamplers_another_way(monkeypatch):
    monkeypatch.setattr(Upsample2D, "__call__", lambda self, states, *_: self.forward(states, None, scale=1.0))


CHANGES = [
    (gate_with_the_halves_swapped, "in-place gates"),
    (upsample_smoothly, "folded upsamplers"),
    (call_upsamplers_another_way, "folded upsamplers"),
]


def faulty(precision):
    return [patch.name for patch in StableDiffusion.patches if patch.fault(HOST, DTYPES[precision])]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_todays_diffusers_passes_and_each_change_to_it_is_found(monkeypatch, precision):
    assert (faulty(precision), attention.slicing_fault(HOST, DTYPES[precision])) == ([], None)
    for change, name in CHANGES:
        with monkeypatch.context() as patch:
            change(patch)
            assert faulty(precision) == [name]


@pytest.mark.parametrize(("change", "name"), CHANGES[:2])
def test_training_and_sampling_fall_back_to_stock(inline, job, monkeypatch, change, name):
    change(monkeypatch)
    job = job.replace(class_prompt="a ball", steps=2)
    logs = (Log(), Log())
    run = train(job, logs[0])
    [sample] = run.sample("a ball", 1, on_event=logs[1])
    assert [log.text_of("stock_layers").count(f" {name}") for log in logs] == [1, 1]
    monkeypatch.setenv("NBTRAIN_CACHE", "other-cache")
    monkeypatch.setattr(StableDiffusion, "patches", [one for one in StableDiffusion.patches if one.name != name])
    unpatched = train(job, output="unpatched")
    assert identical(run, unpatched)
    assert pixel_gap(sample, unpatched.sample("a ball", 1, on_event=Log())[0]) == 0


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_lean_gates_equal_stock(precision):
    assert swiglu.LEAN_GATES.fault(HOST, DTYPES[precision]) is None


def test_in_the_mixed_mode_they_keep_a_third_and_take_values_beyond_fp16():
    torch.manual_seed(0)
    inputs = [(size * torch.randn(8, 256)).requires_grad_() for size in (3, 1e7)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes) or tensor, lambda one: one):
        lean = swiglu._Gate.apply(*inputs, True)
    stock = torch.nn.functional.silu(inputs[0]) * inputs[1]
    assert sum(kept) < 1.01 * stock.nbytes
    gradients = [torch.autograd.grad(output.sum(), inputs) for output in (lean, stock)]
    for found, expected in zip(*gradients, strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()

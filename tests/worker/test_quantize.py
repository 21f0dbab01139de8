"""An NF4 base, with bitsandbytes' real kernels."""

import pytest
import torch
from support.helpers import Log, distance, pixel_gap, tensors, train

import nbtrain
from nbtrain import UserError
from nbtrain.kernel import local
from nbtrain.worker.families import storage


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_layer_is_bitsandbytes_own_and_keeps_no_expanded_weight(dtype, monkeypatch):
    from bitsandbytes.nn import Linear4bit

    monkeypatch.setattr(storage, "_NF4_CHUNK", 1024)
    torch.manual_seed(0)
    plain = torch.nn.Linear(128, 36).requires_grad_(False).to(dtype)
    ours = storage.Nf4Linear(plain, dtype)
    ours.take(lambda: plain.weight, torch.device("cpu"))
    theirs = Linear4bit(128, 36, compute_dtype=dtype, compress_statistics=False, quant_type="nf4")
    theirs.load_state_dict(plain.state_dict())
    theirs.to("cpu")
    assert ours.packed.equal(theirs.weight.data)

    inputs, kept = torch.randn(5, 128, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, id):
        output = ours(inputs)
    assert kept == []
    results = [(one, *torch.autograd.grad(one.square().sum(), inputs)) for one in (output, theirs(inputs))]
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    assert 0.03 < (ours.weight - plain.weight).norm() / plain.weight.norm() < 0.12


@pytest.mark.parametrize("settings", [{}, {"dora": True, "targets": "all", "precision": "bf16"}])
def test_stable_diffusion_learns_much_the_same_on_it(inline, job, settings):
    job = job.replace(class_prompt="a photo of ball", learning_rate=1e-4, preview_every=4, **settings)
    plain, small = train(job), train(job, output="nf4", quantize="nf4")
    assert 0 < distance(plain, small) < 0.8
    assert tensors(plain.weights).keys() == tensors(small.weights).keys()
    assert small.class_images["generated"] == 3
    assert settings or pixel_gap(small.previews[0], small.sample(job.prompt, 1, on_event=Log())[0]) <= 1
    with pytest.raises(UserError, match="quantize: 'nf4' -> 'none'"):
        train(job, output="nf4", steps=8)


def test_the_planner_knows_its_size(inline, job):
    job, log = job.replace(quantize="nf4", memory_limit=1, steps=2), Log()
    train(job, log)
    assert nbtrain.plan(job).peak_gib == pytest.approx(log.of(nbtrain.events.Step)[-1].peak_gib, rel=0.05)


def test_it_needs_a_lora_and_bitsandbytes(job, monkeypatch):
    with pytest.raises(UserError, match="quantize needs method"):
        job.replace(quantize="nf4", method="full")
    monkeypatch.setattr(local, "_is_installed", lambda package: False)
    with pytest.raises(UserError, match="needs bitsandbytes"):
        train(job, quantize="nf4")

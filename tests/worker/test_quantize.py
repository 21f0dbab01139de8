"""An NF4 base, with bitsandbytes' real kernels."""

import pytest
import torch
from support.helpers import Log, pixel_gap, refused, tensors, train

import nbtrain
from nbtrain.kernel import local
from nbtrain.worker.families import storage


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_layer_is_bitsandbytes_own_and_keeps_no_expanded_weight(dtype, monkeypatch):
    from bitsandbytes.nn import Linear4bit

    monkeypatch.setattr(storage, "CHUNK", 1024)
    torch.manual_seed(0)
    plain = torch.nn.Linear(128, 36).requires_grad_(False).to(dtype)
    ours = storage.Nf4Linear(plain, dtype)
    ours.load_weight(lambda: plain.weight, torch.device("cpu"))
    theirs = Linear4bit(128, 36, compute_dtype=dtype, compress_statistics=False, quant_type="nf4")
    theirs.load_state_dict(plain.state_dict())
    theirs.to("cpu")
    assert ours.packed.equal(theirs.weight.data)

    inputs = torch.randn(5, 128, dtype=dtype, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, id):
        output = ours(inputs)
    assert kept == []
    results = [(one, *torch.autograd.grad(one.square().sum(), inputs)) for one in (output, theirs(inputs))]
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    assert 0.03 < (ours.weight - plain.weight).norm() / plain.weight.norm() < 0.12


def loss_on_the_plain_base(job, lora):
    """On fixed noise, after a step too small to change anything."""
    log = Log()
    idle = {"steps": 1, "learning_rate": 1e-12, "preview_every": 1, "sample_steps": 1}
    train(job, log, output=f"with-{lora and lora.stem}", init_lora=lora, **idle)
    return log.of(nbtrain.events.Validation)[0].loss


@pytest.mark.parametrize("settings", [{}, {"dora": True, "targets": "all"}])
@pytest.mark.slow
def test_what_is_learned_on_it_helps_the_plain_base_nearly_as_much(inline, job, settings):
    job = job.replace(steps=30, batch_size=2, **settings)
    plain = train(job)
    small = train(job, output="nf4", quantize="nf4")
    assert tensors(plain.weights).keys() == tensors(small.weights).keys()
    before, *after = (loss_on_the_plain_base(job, lora) for lora in (None, plain.weights, small.weights))
    gain, gain_from_nf4 = (before - loss for loss in after)
    assert gain > 0.05 * before
    assert gain != gain_from_nf4 > 0.95 * gain


@pytest.mark.parametrize("settings", [{}, {"dora": True, "targets": "all", "precision": "bf16"}])
def test_class_images_previews_and_samples_all_use_it(inline, job, models, settings):
    job = job.replace(model=models["sd15"], class_prompt="a ball", steps=2, preview_every=2, **settings)
    train(job, output="plain", precision="fp32")
    small = train(job, quantize="nf4")
    assert small.class_images["generated"] == 3
    assert settings or pixel_gap(small.previews[0], small.sample(job.prompt, 1, on_event=Log())[0]) <= 1
    with refused("setting_changed", "'nf4' -> 'none'", setting="quantize"):
        train(job, steps=8, quantize="none")


def test_the_planner_knows_its_size(inline, job):
    job = job.replace(quantize="nf4", memory_limit=1, steps=2)
    log = Log()
    train(job, log)
    assert nbtrain.plan(job).peak_gib == pytest.approx(log.of(nbtrain.events.Step)[-1].peak_gib, rel=0.05)


def test_it_needs_a_lora_and_bitsandbytes(job, monkeypatch):
    with refused("invalid_setting", 'method = "lora"', setting="quantize"):
        job.replace(quantize="nf4", method="full")
    monkeypatch.setattr(local, "_is_installed", lambda package: False)
    with refused("needs_bitsandbytes"):
        train(job, quantize="nf4")

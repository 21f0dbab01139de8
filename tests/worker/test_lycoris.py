"""A LoKr or a LoHa works wherever a LoRA does."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.helpers import Log, distance, identical, pixel_gap, refused, tensors, train

import nbtrain
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.shapes import split
from nbtrain.models.describe import describe
from nbtrain.settings.job import ModelJob
from nbtrain.worker.profiling.trace import trace_step

pytestmark = pytest.mark.usefixtures("inline")
KINDS = {
    "lokr": {"adapter": "lokr", "rank": 1024, "lokr_factor": 4},
    "low-rank lokr": {"adapter": "lokr", "rank": 1, "alpha": 3, "lokr_factor": 2},
    "loha": {"adapter": "loha", "rank": 2, "alpha": 1},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def job(job):
    return job.replace(steps=3, learning_rate=0.05)


def picture(model, **options):
    return model.sample("a photo of sks ball", 1, on_event=Log(), **options)[0]


@pytest.mark.parametrize(
    ("side", "factor", "smaller"),
    [(127, -1, 1), (128, -1, 8), (250, 8, 5), (360, -1, 18), (512, 4, 4), (1024, 16, 16), (32, 16, 2), (320, 6, 5)],
)
def test_a_side_is_split_as_lycoris_splits_it(side, factor, smaller):
    assert split(side, factor) == smaller


@every_kind
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sdxl", {"targets": "all", "conv_rank": 1, "train_text_encoder": True}),
        pytest.param("z-image", {}, marks=pytest.mark.slow),
    ],
)
def test_its_preview_its_file_and_the_merged_model_agree(job, models, kind, name, settings):
    job = job.replace(model=models[name], **KINDS[kind], **settings)
    run = train(job, preview_every=3)
    expected = picture(run)
    assert pixel_gap(expected, picture(run, base=True)) > 3
    assert pixel_gap(expected, run.previews[0]) <= 1
    merged = run.export(layout="folder", on_event=Log())
    assert pixel_gap(expected, picture(nbtrain.Lora(run.weights, merged), base=True, steps=job.sample_steps)) <= 1


@every_kind
def test_it_resumes_and_starts_from_its_file(job, kind):
    job = job.replace(**KINDS[kind], steps=4)
    whole = train(job)
    train(job, Log(at_step=2), output="broken", gradient_checkpointing=True)
    assert identical(whole, train(job, output="broken"))
    again = train(job.without(*KINDS[kind]), output="again", init_lora=whole.weights, steps=1, learning_rate=1e-9)
    assert (again.job.adapter, again.job.lokr_factor) == (job.adapter, job.lokr_factor)
    torch.testing.assert_close(tensors(again.weights), tensors(whole.weights), atol=1e-5, rtol=0)


def test_kinds_are_stacked_scaled_merged_and_described(job):
    runs = [train(job, output=kind.replace(" ", "-"), **settings) for kind, settings in KINDS.items()]
    runs.append(train(job))
    first = nbtrain.Lora(runs[0].weights)
    others = [(run.weights, 0.5) for run in runs[1:]]
    stacked = picture(first, strength=0.7, loras=others)
    assert pixel_gap(stacked, picture(first)) > 3
    assert pixel_gap(stacked, picture(first.merge(others, strength=0.7))) <= 1
    assert pixel_gap(picture(first, strength=0), picture(first, base=True)) == 0
    assert "is a LoKr for sd15" in first.describe()
    assert first.to_json()["adapter"] == "lokr"


@pytest.mark.parametrize("adapter", ["lokr", "loha"])
@pytest.mark.parametrize("name", ["qwen-image-2.1", "flux3-klein", "flux1"])
@pytest.mark.slow
def test_it_trains_on_a_quantised_base_in_mixed_fp16(job, models, name, adapter):
    job = job.replace(model=models[name], adapter=adapter, quantize="nf4", learning_rate=1e-3)
    run = train(job, precision="fp16")
    found, expected = (tensors(one.weights) for one in (run, train(job, output="fp32")))
    assert found.keys() == expected.keys()
    assert sum((found[key] - expected[key]).abs().sum() for key in found) < 1e-4 * sum(map(torch.numel, found.values()))
    assert picture(run)


def test_every_form_that_lycoris_writes_is_read(models):
    base = describe(ModelJob(model=models["sd15"]))
    name = "unet.down_blocks.0.resnets.0.conv1"
    generator = torch.Generator().manual_seed(0)

    def change_of(**shapes):
        made = {role: torch.randn(shape, generator=generator) for role, shape in shapes.items()}
        stem = "lycoris_" + name.removeprefix("unet.").replace(".", "_")
        save_file(
            {f"{stem}.{role}": one for role, one in made.items()} | {f"{stem}.alpha": torch.tensor(6.0)},
            "a.safetensors",
        )
        return torch.from_numpy(open_lora(Path("a.safetensors"), base).factors(name).change()).view(16, 16, 3, 3), made

    def tucker(core, up, down):
        return torch.einsum("ijkl,jr,ip->prkl", core, down, up).contiguous()

    found, one = change_of(lokr_w1=(2, 4), lokr_w2=(8, 4, 3, 3))
    torch.testing.assert_close(found, torch.kron(one["lokr_w1"][..., None, None], one["lokr_w2"]))
    found, one = change_of(lokr_w1_a=(2, 2), lokr_w1_b=(2, 4), lokr_w2_a=(2, 8), lokr_w2_b=(2, 4), lokr_t2=(2, 2, 3, 3))
    large = tucker(one["lokr_t2"], one["lokr_w2_a"], one["lokr_w2_b"])
    torch.testing.assert_close(found, 3 * torch.kron((one["lokr_w1_a"] @ one["lokr_w1_b"])[..., None, None], large))
    sizes = {"hada_t": (2, 2, 3, 3), "hada_w{}_a": (2, 16), "hada_w{}_b": (2, 16)}
    found, one = change_of(
        **{(role + "{}" * ("{" not in role)).format(n): size for role, size in sizes.items() for n in "12"}
    )
    halves = [tucker(one[f"hada_t{n}"], one[f"hada_w{n}_a"], one[f"hada_w{n}_b"]) for n in "12"]
    torch.testing.assert_close(found, 3 * halves[0] * halves[1], atol=1e-4, rtol=1e-4)


def test_a_lokr_of_fused_layers_is_sampled_but_not_trained_on(job, models):
    stem = "diffusion_model.layers.0.attention.qkv"
    small, large = torch.randn(4, 4), torch.randn(36, 12)
    save_file({f"{stem}.lokr_w1": small, f"{stem}.lokr_w2": large}, "fused.safetensors")
    lora = nbtrain.Lora("fused.safetensors", models["z-image"])
    change = lora._fitted.factors("transformer.layers.0.attention.to_k").change()
    assert np.allclose(change, torch.kron(small, large)[48:96])
    assert pixel_gap(picture(lora, steps=2), picture(lora.convert(), steps=2)) <= 1
    with refused("untrainable_adapter"):
        train(job, model=models["z-image"], init_lora="fused.safetensors")


def test_a_damaged_file_and_dora_are_refused(job):
    weights = load_file(train(job, adapter="loha").weights)
    save_file({key: one for key, one in weights.items() if "w2_b" not in key}, "cut.safetensors")
    with refused("damaged_lora"):
        nbtrain.Lora("cut.safetensors")
    with refused("invalid_setting", setting="dora"):
        job.replace(adapter="lokr", dora=True)


def test_adafactor_trains_a_lora_from_whole_batches(job):
    job = job.replace(optimizer="adafactor", batch_size=2, steps=4, learning_rate=1e-3)
    whole = train(job)
    assert distance(whole, train(job, output="apart", micro_batch=1)) < 0.02
    train(job, Log(at_step=2), output="broken")
    assert identical(whole, train(job, output="broken"))


@pytest.mark.parametrize(("model", "adapter"), [("sd15", "loha"), ("qwen-image-2.1", "lokr")])
@pytest.mark.slow
def test_the_plan_covers_its_trace(model, adapter):
    job = nbtrain.Job(model=model, images="photos", prompt="sks dog", output="run", adapter=adapter)
    plan = nbtrain.plan(job, gpu="T4")
    traced = trace_step(job, describe(job), plan.setup)
    assert plan.fits
    assert 0.98 * traced <= plan.peak_gib <= 1.2 * traced


def test_a_full_lokr_has_the_kernel_sizes_that_lycoris_expects(job, models):
    weights = tensors(train(job, model=models["sd15"], targets="kohya", steps=1, **KINDS["lokr"]).weights)
    dimensions = {key.rpartition("_")[0].split("_")[-2]: one.ndim for key, one in weights.items() if "lokr_w2" in key}
    assert (dimensions["proj"], dimensions["to"]) == (4, 2)

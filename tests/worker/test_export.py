"""Exports, held against stock diffusers."""

import json
import re

import diffusers
import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import tiny
from support.helpers import Log, identical, pixel_gap, refused, tensors, train

import nbtrain
from nbtrain.loras.layouts import in_kohyas
from nbtrain.loras.matrices import Matrices
from nbtrain.models.describe import describe
from nbtrain.settings.job import ModelJob
from nbtrain.worker.adapters import lora as lora_adapter

pytestmark = pytest.mark.usefixtures("inline")
FAMILIES = ["sd15", "sd21", "sdxl"]
PARTS = ("unet", "text_encoder", "text_encoder_2")


@pytest.fixture
def job(job):
    return job.replace(steps=2, learning_rate=0.02, sample_steps=3, train_text_encoder=True)


def sample(run, **options):
    return run.sample(run.job.prompt, 1, on_event=Log(), **options)[0]


def stock_sample(pipe, run):
    return tiny.stock_picture(pipe, run.job.prompt, 0, run.job)


def weights_of(pipe):
    modules = {part: getattr(pipe, part) for part in (*PARTS, "vae") if hasattr(pipe, part)}
    return {
        f"{part}.{name}".replace("text_model.", ""): value
        for part, module in modules.items()
        for name, value in module.state_dict().items()
    }


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("targets", "alpha"), [("attention", 1), ("attention_ff", 16), ("all", 2)])
def test_stock_diffusers_applies_every_layer_at_the_trained_strength(job, models, family, targets, alpha):
    run = train(job, model=models[family], targets=targets, rank=4, alpha=alpha)
    trained = tensors(run.path / "checkpoints/step-2/weights-000.safetensors")
    pipe = tiny.stock(models[family], run.weights)
    applied = 0
    for part in PARTS:
        for path, layer in getattr(pipe, part).named_modules() if hasattr(pipe, part) else []:
            if hasattr(layer, "lora_A"):
                name = f"{part}.{path}".replace("text_model.", "")
                expected = (
                    trained[f"{name}.lora_B.weight"].flatten(1)
                    @ trained[f"{name}.lora_A.weight"].flatten(1)
                    * alpha
                    / 4
                )
                torch.testing.assert_close(layer.get_delta_weight(layer.active_adapters[0]).flatten(1), expected)
                applied += 1
    assert applied == len(trained) / 2
    assert pixel_gap(sample(run), stock_sample(pipe, run)) <= 1 < pixel_gap(sample(run), sample(run, base=True))


def test_keys_and_metadata_are_kohyas(job, models):
    expected = {
        "sd15": (
            "sd_v1",
            "lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn1_to_q",
            "lora_te_text_model_encoder_layers_0_self_attn_q_proj",
        ),
        "sdxl": (
            "sdxl_base_v1-0",
            "lora_unet_middle_block_1_transformer_blocks_1_attn2_to_out_0",
            "lora_te2_text_model_encoder_layers_2_self_attn_out_proj",
        ),
    }
    for family, (version, *names) in expected.items():
        with safe_open(train(job, model=models[family], alpha=2, output=family).weights, "pt") as file:
            keys = list(file.keys())
            metadata = file.metadata()
            assert [file.get_tensor(f"{name}.alpha").item() for name in names] == [2, 2]
        assert all(
            re.fullmatch(r"lora_(unet|te[12]?_text_model)_\w+\.(alpha|lora_(down|up)\.weight)", key) for key in keys
        )
        assert (metadata["ss_base_model_version"], metadata["ss_steps"], metadata["modelspec.trigger_phrase"]) == (
            version,
            "2",
            "sks",
        )


def test_full_size_sdxl_names():
    base = describe(ModelJob(model="sdxl"))
    paths = [
        "down_blocks.1.attentions.0.proj_in",
        "down_blocks.2.resnets.1.conv2",
        "up_blocks.1.attentions.2.proj_out",
        "up_blocks.0.upsamplers.0.conv",
    ]
    names = [
        "input_blocks_4_1_proj_in",
        "input_blocks_8_0_out_layers_3",
        "output_blocks_5_1_proj_out",
        "output_blocks_2_2_conv",
    ]
    for path, name in zip(paths, names, strict=True):
        assert f"lora_unet_{name}.alpha" in in_kohyas(
            {f"unet.{path}": Matrices(np.ones((1, 1)), np.ones((1, 1)), 1)}, base
        )


def test_strength_scales_a_lora(job, models):
    run = train(job, model=models["sd15"])
    pipe = tiny.stock(models["sd15"], run.weights)
    pipe.set_adapters(pipe.get_active_adapters(), 0.5)
    assert (
        pixel_gap(sample(run, strength=0.5), stock_sample(pipe, run))
        <= 1
        < pixel_gap(sample(run, strength=0.5), sample(run))
    )


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_a_dora_works_in_diffusers_and_merged(job, models, family):
    run = train(job, model=models[family], dora=True, alpha=2, targets="all")
    ours = sample(run)
    twin = run.weights.with_suffix(".diffusers.safetensors")
    assert {
        value.shape[1:].numel() for name, value in tensors(run.weights).items() if name.endswith(".dora_scale")
    } == {1}
    assert pixel_gap(ours, stock_sample(tiny.stock(models[family], twin), run)) <= 1
    assert pixel_gap(ours, stock_sample(tiny.stock(run.export(layout="folder", on_event=Log())), run)) <= 1
    assert pixel_gap(sample(run, base=True), stock_sample(tiny.stock(models[family]), run)) <= 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.slow
def test_whole_models_load_in_stock_diffusers_as_a_folder_and_a_single_file(job, models, family, method):
    run = train(job, model=models[family], method=method, alpha=2, targets="all", learning_rate=0.003)
    folder, file = (run.export(layout=layout, on_event=Log()) for layout in ("folder", "single_file"))
    pipe = tiny.stock(folder)
    assert pixel_gap(sample(run), stock_sample(pipe, run)) <= 1 < pixel_gap(sample(run), sample(run, base=True))
    assert not any(str(models.home) in config.read_text() for config in folder.rglob("*.json"))
    from diffusers.loaders import single_file_utils as stock

    original = tensors(file)
    expected = weights_of(pipe)
    parts = {
        "unet": stock.convert_ldm_unet_checkpoint(original, pipe.unet.config),
        "vae": stock.convert_ldm_vae_checkpoint(original, pipe.vae.config),
    }
    if family == "sd21":
        parts["text_encoder"] = stock.convert_open_clip_checkpoint(pipe.text_encoder, original)
    else:
        parts["text_encoder"] = stock.convert_ldm_clip_checkpoint(original)
    if family == "sdxl":
        parts["text_encoder_2"] = stock.convert_open_clip_checkpoint(
            pipe.text_encoder_2, original, "conditioner.embedders.1.model."
        )
    converted = {
        f"{part}.{name}".replace("text_model.", ""): value
        for part, state in parts.items()
        for name, value in state.items()
    }
    torch.testing.assert_close(converted, expected, rtol=0, atol=0)


def test_a_half_precision_model_with_a_checker_samples_with_default_arguments(job, models):
    run = train(job, model=models.with_checker(2), method="full", precision="bf16", learning_rate=1e-4)
    assert {value.dtype for name, value in tensors(run.weights).items() if not name.startswith("safety")} == {
        torch.float16
    }
    result = diffusers.DiffusionPipeline.from_pretrained(run.weights)("a ball", num_inference_steps=3)
    assert result.nsfw_content_detected == [False]
    assert json.loads((run.weights / "model_index.json").read_text())["safety_checker"][0]


def test_an_export_that_cannot_be_read_back_is_not_reported(job, monkeypatch):
    write = lora_adapter.write_tensors
    monkeypatch.setattr(lora_adapter, "write_tensors", lambda tensors, file, metadata: file.write_bytes(b""))
    with refused("empty_file"):
        train(job)
    assert nbtrain.Run(job.output).to_json()["weights"] is None
    monkeypatch.setattr(lora_adapter, "write_tensors", write)
    log = Log()
    assert identical(train(job, log), train(job, output="unbroken"))
    assert "training" not in log.stages


def test_convolutions_have_a_rank_of_their_own(job, models):
    job = job.replace(model=models["sd15"], targets="kohya", conv_rank=2, conv_alpha=1, alpha=3, steps=3)
    train(job, Log(at_step=1))
    run = train(job)
    assert {len(value) for name, value in tensors(run.weights).items() if "lora_down" in name} == {2, 4}
    assert identical(run, train(job, output="unbroken"))
    for pipe in (tiny.stock(job.model, run.weights), tiny.stock(run.export(layout="folder", on_event=Log()))):
        assert pixel_gap(sample(run), stock_sample(pipe, run)) <= 1 < pixel_gap(sample(run), sample(run, base=True))
    alphas = {name: float(value) for name, value in tensors(run.weights).items() if name.endswith(".alpha")}
    block = "lora_unet_up_blocks_0_resnets_0"
    assert [alphas[f"{block}_{name}.alpha"] for name in ("conv1", "conv_shortcut", "time_emb_proj")] == [1, 3, 3]

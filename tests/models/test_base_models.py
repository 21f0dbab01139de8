import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from support import tiny
from support.checkpoints import described, header_only, single_file
from support.helpers import Log, identical, refused, tensors, train, write_files

import nbtrain
from nbtrain.core.families import catalog
from nbtrain.worker.families import open_family

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize(
    ("family", "counts"),
    [
        ("sd15", [859_520_964, 83_653_863, 123_060_480]),
        ("sd21", [865_910_724, 83_653_863, 340_387_840]),
        ("sdxl", [2_567_463_684, 83_653_863, 123_060_480, 694_659_840]),
    ],
)
def test_presets_have_the_published_sizes(job, family, counts):
    base = described(job, family)
    with torch.device("meta"):
        parts = [open_family(base).build(part) for part in base.spec.weighted_parts]
    assert [sum(weight.numel() for weight in part.parameters()) for part in parts] == counts


@pytest.mark.parametrize("family", ["sd15", "sd21", "sdxl"])
def test_a_single_file_trains_like_its_folder(job, models, family):
    job = job.replace(steps=2, train_text_encoder=True, class_prompt="a ball")
    file = single_file(job, models[family])
    assert identical(
        train(job, model=file, config_from=models[family]), train(job, model=models[family], output="folder")
    )


@pytest.mark.parametrize(
    ("family", "more", "metadata", "prediction"),
    [
        ("sd15", [], None, "epsilon"),
        ("sdxl", [], None, "epsilon"),
        ("sdxl", ["v_pred"], None, "v_prediction"),
        ("sdxl", [], {"modelspec.prediction_type": "v"}, "v_prediction"),
        ("sd15", [], {"modelspec.predict_key": "v"}, "v_prediction"),
        ("sd21", [], {"modelspec.predict_key": "epsilon"}, "epsilon"),
        ("sd15", ["lora_te_text_model_encoder_layers_0_mlp_fc1.alpha"], None, "epsilon"),
        ("sd21", [], None, "v_prediction"),
        ("sd21", [], {"modelspec.prediction_type": "epsilon"}, "epsilon"),
    ],
)
def test_family_and_prediction_come_from_the_header(job, family, more, metadata, prediction):
    base = described(job, header_only(family, more, metadata))
    assert (base.family, base.prediction_type) == (family, prediction)
    assert bool(base.notes) == (family == "sd21" and not metadata)


def test_overrides_and_other_marks(job):
    base = described(job, header_only("sdxl", ["v_pred", "ztsnr"]), prediction_type="epsilon", family="sd15")
    assert (base.family, base.prediction_type, base.configs["scheduler"]["rescale_betas_zero_snr"]) == (
        "sd15",
        "epsilon",
        True,
    )
    Path("a.yaml").write_text('model:\n  params:\n    parameterization: "v"\n')
    assert described(job, header_only("sd15")).prediction_type == "v_prediction"


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: b"<!DOCTYPE html><title>Sign in</title>", ["web_page"]),
        (lambda: b'{"error": "Unauthorized"}', ["web_page"]),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", ["lfs_pointer"]),
        (lambda: b"", ["empty_file"]),
        (lambda: pickle.dumps(Trap()), ["pickled_file"]),
        (lambda: Path(header_only("sd15")).read_bytes()[:-100], ["file_is_cut_off"]),
        (lambda: Path(header_only("sd15")).read_bytes()[:40], ["damaged_header"]),
        (lambda: Path(header_only("sd15", channels=9)).read_bytes(), ["inpainting_model"]),
        (lambda: save({"lora_unet_x.alpha": torch.zeros(1)}), ["model_is_a_lora"]),
        (lambda: Path(header_only("sd15", vae=[])).read_bytes(), ["model_has_no_vae", "vae = "]),
        (
            lambda: Path(header_only("sdxl", ["edm_mean", "edm_std"])).read_bytes(),
            ["other_schedule", "EDM", "edm_mean"],
        ),
        (
            lambda: Path(header_only("sdxl", ["edm_vpred.sigma_max"])).read_bytes(),
            ["other_schedule", "CosXL", "edm_vpred"],
        ),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(job, content, expected):
    write_files(".", {"model.safetensors": content()})
    with refused(*expected):
        train(job, model="model.safetensors", device="cpu")
    assert not any(Path(name).exists() for name in ("run", "cache", "sprung"))


def test_pickled_weights_in_a_folder_load_only_as_tensors(job, models):
    shutil.copytree(models["sd15"], "old")
    file = Path("old/unet/diffusion_pytorch_model.safetensors")
    torch.save(tensors(file), file.with_suffix(".bin"))
    file.unlink()
    assert identical(train(job, model="old"), train(job, model=models["sd15"], output="new"))
    torch.save({"weight": Trap()}, file.with_suffix(".bin"))
    with pytest.raises(nbtrain.NbtrainError):
        train(job, model="old", output="trapped")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("gone", "code"),
    [
        ("tokenizer/tokenizer.json", "no_tokenizer"),
        ("vae/diffusion_pytorch_model.safetensors", "no_weights"),
        ("model_index.json", "not_a_diffusers_model"),
    ],
)
def test_an_incomplete_folder_is_refused_before_any_work(job, models, gone, code):
    (shutil.copytree(models["sd15"], Path("part")) / gone).unlink()
    with refused(code):
        train(job, model="part")
    assert not Path("run").exists()


def test_only_the_needed_files_are_downloaded_in_half_precision(job, hub, tmp_path):
    pipe = tiny.pipeline("sd15", threshold=2)
    pipe.save_pretrained("repo")
    pipe.to(torch.float16).save_pretrained("repo", variant="fp16")
    write_files(
        "repo",
        {
            "whole.ckpt": b"x",
            "unet/diffusion_pytorch_model.bin": b"x",
            "unet/diffusion_pytorch_model.non_ema.safetensors": b"x",
        },
    )
    hub.publish("maker/half", tmp_path / "repo")
    run = train(job, model="maker/half", safety_checker=False)
    weights = [name for name in hub.downloads if not name.endswith(".json")]
    assert sorted(name.split("/")[0] for name in weights) == ["text_encoder", "unet", "vae"]
    assert all(name.endswith(".fp16.safetensors") for name in weights)
    assert run.record.base.revision == hub.repos["maker/half"].sha(hub.repos["maker/half"].files)


def test_a_run_stays_on_its_commit_and_works_offline(job, hub, models):
    hub.publish("maker/moving", models["sd15"])
    job = job.replace(model="maker/moving")
    unbroken = train(job, output="unbroken")
    train(job, steps=2)
    hub.drop = "."
    assert identical(train(job, output="offline"), unbroken)
    hub.drop = None
    hub.publish("maker/moving", models["sd21"])
    assert identical(train(job), unbroken)


@pytest.mark.parametrize(
    "form",
    [
        "maker/{}",
        "maker/{}/model.safetensors",
        "https://huggingface.co/maker/{}/blob/main/model.safetensors?download=true",
    ],
)
def test_a_single_file_on_the_hub(job, hub, models, tmp_path, form):
    name, job = f"one-{len(form)}", job.replace(steps=1)
    hub.publish(
        f"maker/{name}", write_files("repo", {"model.safetensors": single_file(job, models["sd15"]).read_bytes()})
    )
    hub.publish("maker/parts", models["sd15"])
    assert identical(
        train(job, model=form.format(name), config_from="maker/parts"), train(job, model=models["sd15"], output="local")
    )
    assert [file for file in hub.downloads if not file.endswith(".json")] == ["model.safetensors"]


def test_missing_gated_and_offline_each_get_their_own_next_step(job, hub, models):
    hub.publish("maker/gated", models["sd15"], gated=True)
    for settings, code in (
        ({"model": "maker/nothing"}, "not_found"),
        ({"model": "maker/gated"}, "gated_repo"),
        ({"model": "maker/gated", "revision": "v9"}, "no_such_revision"),
        ({"model": "ftp://models.example/12345"}, "not_https"),
    ):
        with refused(code):
            train(job, **settings)
    hub.drop = "."
    with refused("unreachable"):
        train(job, model="maker/far")
    assert not Path("run").exists()


def edited(folder, changes):
    copy = shutil.copytree(folder, Path("edited").absolute())
    for name, values in changes.items():
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | values))
    return copy


@pytest.mark.parametrize(
    ("changes", "value"),
    [
        ({"scheduler/scheduler_config.json": {"_class_name": "EDMEulerScheduler"}}, "EDMEulerScheduler"),
        ({"model_index.json": {"scheduler": ["diffusers", "EDMDPMSolverMultistepScheduler"]}}, "Playground v2.5"),
        ({"scheduler/scheduler_config.json": {"_class_name": "FlowMatchEulerDiscreteScheduler"}}, "flow matching"),
        ({"vae/config.json": {"latents_mean": [-1.6, 1.9, -1.4, 2.5]}}, "latents_mean"),
    ],
)
def test_another_noise_schedule_is_refused_by_name_before_its_weights_come(job, hub, models, changes, value, tmp_path):
    hub.publish(name := f"maker/{tmp_path.name}", edited(models["sdxl"], changes))
    with refused("other_schedule", name, value):
        train(job, model=name, prediction_type="epsilon")
    assert all(file.endswith(".json") for file in hub.downloads)


@pytest.mark.parametrize("version", ["0.6.0", "0.9.0"])
def test_an_old_repo_has_the_size_that_diffusers_gives_it_and_so_has_its_export(job, models, version):
    folder = edited(models["sd15"], {"unet/config.json": {"_diffusers_version": version, "sample_size": 32}})
    stock = tiny.stock(folder)
    side = stock.unet.config.sample_size * stock.vae_scale_factor
    assert described(job, folder).resolution == side == (256 if version == "0.6.0" else 128)
    merged = train(job, model=folder, resolution=32, steps=1).export(layout="folder", on_event=Log())
    assert described(job, merged).resolution == side


@pytest.mark.parametrize(
    ("preset", "prediction"),
    [("illustrious", "epsilon"), ("Pony", "epsilon"), ("noobai", "epsilon"), ("noobai-vpred", "v_prediction")],
)
def test_derivatives_are_planned_without_the_hub(job, hub, preset, prediction):
    hub.drop = "."
    base, plan = described(job, preset), nbtrain.plan(job.replace(model=preset), "T4")
    assert (base.family, base.prediction_type, plan.fits, round(plan.download_gib)) == ("sdxl", prediction, True, 6)


def test_a_presets_schedule_holds_for_its_downloaded_file_and_reaches_the_card(job, hub, models):
    preset = catalog.DERIVATIVES["noobai-vpred"]
    hub.publish(preset.repo, write_files("repo", {preset.file: single_file(job, models["sdxl"]).read_bytes()}))
    run = train(job, model="noobai-vpred", config_from=models["sdxl"], device="cpu", resolution=32, steps=1)
    run.push("me/anime")
    card = hub.repos["me/anime"].files["README.md"].decode()
    assert "prediction_type='v_prediction', rescale_betas_zero_snr=True" in card
    assert "ModelSamplingDiscrete" not in card
    assert run._sampler.base.configs["scheduler"]["rescale_betas_zero_snr"]


def test_a_folder_keeps_a_name_that_has_since_become_a_presets(job, models):
    Path("illustrious").mkdir()
    shutil.copytree(models["sd15"], "pony")
    assert (described(job, "pony").family, described(job, "illustrious").family) == ("sd15", "sdxl")

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file
from support.checkpoints import described, single_file
from support.helpers import Log, identical, pixel_gap, refused, tensors, train, write_files

pytestmark = pytest.mark.usefixtures("inline")
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def job(job):
    return job.replace(steps=1)


@pytest.fixture
def other(models):
    """The tiny SD1 model, with another VAE."""
    folder = shutil.copytree(models["sd15"], Path("other").absolute())
    save_file({name: weight * 1.5 for name, weight in tensors(models["sd15"] / "vae" / WEIGHTS).items()}, "new")
    Path("new").replace(folder / "vae" / WEIGHTS)
    return folder


def test_every_form_of_a_vae_trains_like_a_model_that_has_it(job, models, other, hub, site):
    expected, whole = train(job, model=other, output="expected"), tensors(single_file(job, other))
    prefix, weights = "first_stage_model.", tensors(other / "vae" / WEIGHTS)
    older = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    site.files["a.vae"] = save({name.removeprefix(prefix): whole[name] for name in whole if name.startswith(prefix)})
    save_file(
        {re.sub("|".join(older), lambda old: older[old[0]], name): weights[name] for name in weights}, "old.safetensors"
    )
    save_file({name: whole[name] for name in whole if not name.startswith(prefix)}, "bare.safetensors")
    hub.publish("maker/vae", other / "vae")
    hub.publish("maker/whole", other)
    forms = [other, "old.safetensors", "model.safetensors", "maker/vae", "maker/whole", f"{site.storage}/a.vae"]
    for number, vae in enumerate(forms):
        model = {"model": models["sd15"]} if number % 2 else {"model": "bare.safetensors", "config_from": other}
        assert identical(train(job, vae=vae, output=f"run-{number}", **model), expected), vae
    assert not identical(train(job, model=models["sd15"]), expected)


def test_it_goes_into_samples_merges_and_the_card_and_cannot_change_in_a_run(job, models, other, hub):
    hub.publish("maker/for-the-card", other)
    run = train(job, model=models["sd15"], vae="maker/for-the-card")
    [ours], [expected] = (one.sample("a ball", 1, on_event=Log()) for one in (run, train(job, model=other, output="b")))
    assert pixel_gap(ours, expected) == 0
    merged, own = (tensors(folder / "vae" / WEIGHTS) for folder in (run.export(layout="folder", on_event=Log()), other))
    assert all(merged[name].equal(own[name]) for name in own)
    run.push("me/ball")
    assert b"from_pretrained('maker/for-the-card', subfolder='vae')" in hub.repos["me/ball"].files["README.md"]
    hub.publish("maker/for-the-card", models["sd15"])
    assert train(job, model=models["sd15"], vae="maker/for-the-card", steps=2).resumed_from == 1
    with refused("setting_changed", "'maker/for-the-card' -> None", setting="vae"):
        train(job, model=models["sd15"], steps=3)


def test_what_is_no_fitting_vae_is_refused_at_once(job, models, other):
    config = other / "vae/config.json"
    config.write_text(config.read_text().replace('"scaling_factor": 0.5', '"scaling_factor": 0.13025'))
    write_files(".", {"lora.safetensors": save({"a": torch.zeros(1)}), "anime.vae.pt": b"PK" + bytes(99)})
    for model, vae, code in (
        (models["sd15"], other, "vae_does_not_fit"),
        ("sd15", models["sd15"] / "vae" / WEIGHTS, "vae_does_not_fit"),
        ("sd15", "lora.safetensors", "not_a_vae"),
        ("sd15", "anime.vae.pt", "pickled_file"),
        ("sd15", "gone.safetensors", "vae_not_found"),
        ("flux1", other, "vae_does_not_fit"),
    ):
        with refused(code):
            described(job, model, vae=vae)

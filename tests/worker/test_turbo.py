"""A Turbo model trains under a frozen adapter, which is in neither its previews nor its export."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support import tiny
from support.helpers import Log, distance, identical, pixel_gap, refused, tensors, train

import nbtrain
from nbtrain.core.families.catalog import FAMILIES

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def job(job):
    return job.replace(steps=2, learning_rate=1e-2)


def published_adapter(job, folder):
    """Train some LoRA on the model, and return it under ai-toolkit's names, with the model that it is merged into."""
    run = train(job, model=folder, output="adapter", learning_rate=0.05, targets="all", seed=7)
    weights = {key.replace("transformer.", "diffusion_model.", 1): one for key, one in load_file(run.weights).items()}
    Path("published").mkdir()
    save_file(weights, "published/adapter.safetensors")
    return Path("published/adapter.safetensors").absolute(), run.export(layout="folder", on_event=Log())


@pytest.mark.parametrize("name", ["z-image", "krea2"])
def test_it_learns_as_with_the_adapter_merged_in_and_previews_without_it(job, name, models, hub):
    adapter, merged = published_adapter(job, models[name])
    owner, repo, file = FAMILIES[name].turbo.training_adapter.split("/")
    adapter.rename(adapter.with_name(file))
    hub.publish(f"{owner}/{repo}", adapter.parent)
    turbo = shutil.copytree(models[name], "my-turbo")
    job = job.replace(model=Path(turbo).absolute(), steps=4, preview_every=4).without("sample_steps")

    run = train(job, log := Log())
    assert f"{owner}/{repo}" in log.text_of("base_model")
    assert (run.job.sample_steps, run.job.guidance) == (8, 0)
    assert distance(run, train(job, model=merged, output="merged", preview_every=0)) < 0.01
    without = train(job, output="without", training_adapter="off", preview_every=0)
    assert distance(run, without) > 0.1
    assert tensors(run.weights).keys() == tensors(without.weights).keys()
    stock = tiny.stock_picture(tiny.stock(turbo, run.weights), job.prompt, 0, run.job, width=64, height=64)
    assert pixel_gap(run.previews[0], stock) <= 1

    train(job, Log(at_step=2), output="broken", gradient_checkpointing=True)
    assert identical(run, train(job, output="broken"))
    with refused("setting_changed", setting="training_adapter"):
        train(job, training_adapter="off", steps=6)


def test_a_distilled_model_without_an_adapter_is_refused_unless_the_user_insists(job, models):
    job = job.replace(model=models["flux3-distilled"])
    for action in (train, nbtrain.check):
        with refused("distilled_model", 'model = "flux3-klein"', 'training_adapter = "off"'):
            action(job)
    assert not Path(job.output).exists()
    train(job, training_adapter="off")
    assert train(job, steps=3).step == 3  # a run keeps what it began with


def test_an_adapter_has_to_fit(job, models):
    adapter, _ = published_adapter(job, models["z-image"])
    with refused("lora_does_not_fit"):
        nbtrain.check(job.replace(model=models["krea2"], training_adapter=adapter))
    with refused("takes_no_training_adapter"):
        nbtrain.check(job.replace(training_adapter=adapter))


def test_a_model_whose_distillation_was_undone_is_no_turbo():
    spec = FAMILIES["z-image"]
    assert spec.names_turbo("z_image_turbo_int8_convrot.safetensors")
    assert not spec.names_turbo("ostris/Z-Image-De-Turbo")

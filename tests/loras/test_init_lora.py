"""A run that starts from someone's LoRA."""

import json
import shutil

import pytest
from support import loras, tiny
from support.helpers import Log, identical, pixel_gap, refused, tensors, train

import nbtrain
from nbtrain.loras.stored import mark_of
from nbtrain.projects.project import Project

pytestmark = pytest.mark.usefixtures("inline")
LOCON = {loras.CONVOLUTIONS: (2, 1.0), r"up_blocks.*attn2\.to_k$": (6, 0.5), loras.ATTENTION: (8, 3.0)}
IDLE = {"steps": 1, "learning_rate": 1e-9}


def picture(source, **options):
    return source.sample("a ball", 1, steps=2, on_event=Log(), **options)[0]


def shapes(file):
    return {key: float(one) if key.endswith(".alpha") else one.shape for key, one in tensors(file).items()}


@pytest.fixture
def start(job, models, tmp_path):
    adapters = loras.random_adapters(tiny.stock(models["sd15"]), LOCON)
    return adapters, job.replace(model=models["sd15"], init_lora=loras.save_kohya(adapters, tmp_path / "k.safetensors"))


@pytest.mark.parametrize("save", [loras.save_kohya, loras.save_diffusers, loras.save_peft])
def test_it_keeps_the_files_effect_layers_ranks_and_alphas(start, tmp_path, save):
    (adapters, job), log = start, Log()
    run = train(job, log, init_lora=save(adapters, tmp_path / "start"), targets="all", train_text_encoder=False, **IDLE)
    assert shapes(run.weights) == shapes(tmp_path / "k.safetensors")
    assert (run.job.rank, run.job.conv_rank, run.job.train_text_encoder) == (8, 2, True)
    assert all(name in log.text_of("init_lora") for name in ("rank and targets", "train_text_encoder"))
    original = nbtrain.Lora(job.init_lora, job.model)
    assert pixel_gap(picture(run), picture(original)) <= 1 < pixel_gap(picture(run), picture(run, base=True))
    if save is loras.save_kohya:
        merged = tiny.stock(run.export(layout="folder", on_event=Log()))
        assert pixel_gap(tiny.stock_picture(merged, "a ball", 0, run.job), picture(original)) <= 1


def test_it_resumes_exactly_without_the_file_and_not_with_another(start, tmp_path):
    _, job = start
    unbroken = train(job, output="unbroken", alpha=5)
    train(job, Log(at_step=2), alpha=5)
    with refused("setting_changed", "5.0 -> 6.0", setting="alpha"):
        train(job, alpha=6)
    with refused("setting_changed", setting="init_lora"):
        train(job, alpha=5, init_lora=unbroken.weights)
    shutil.move(job.init_lora, tmp_path / "elsewhere")
    assert nbtrain.check(job).photos
    assert identical(train(job, alpha=5), unbroken)
    with refused("lora_not_found", "init_lora: "):
        nbtrain.train(job, Log(), from_step=0)


def test_a_dora_another_alpha_or_a_text_encoder_can_be_added_with_the_effect_kept(job):
    first = train(job, alpha=8)
    second = train(job, output="second", init_lora=first.weights, alpha=2, dora=True, train_text_encoder=True, **IDLE)
    added = shapes(second.weights).keys() - shapes(first.weights).keys()
    assert any("lora_te" in key for key in added) and any("dora_scale" in key for key in added)
    third = train(job, output="third", init_lora=second.weights, **IDLE)
    assert third.job.dora and max(pixel_gap(picture(first), picture(run)) for run in (second, third)) <= 1


def test_a_run_that_recorded_no_layers_goes_on_with_those_of_its_settings(job):
    first = train(job, output="first")
    job = job.replace(targets="all")
    run = train(job, Log(at_step=2))
    record = json.loads((run.path / "run.json").read_text())
    record["job"]["init_lora"], record["init_lora"] = str(first.weights), mark_of(first.weights)
    del record["adapters"]
    (run.path / "run.json").write_text(json.dumps(record))
    assert identical(train(job, init_lora=first.weights), train(job, output="unbroken"))


def test_a_wrong_file_is_refused_by_check_and_before_class_images(start, job, models, tmp_path):
    _, fitting = start
    of_text = loras.random_adapters(tiny.stock(models["flux1"]), {"self_attn.q_proj$": (2, 2.0)})
    with_text = loras.save_kohya(of_text, tmp_path / "flux.safetensors")
    for changed, expected in [
        (job.replace(init_lora=fitting.init_lora), ["lora_does_not_fit", "sd15"]),
        (job.replace(init_lora="gone.safetensors"), ["lora_not_found", "gone.safetensors"]),
        (
            job.replace(model=models["flux1"], init_lora=with_text),
            ["untrainable_text_encoder", "convert(text_encoder=False)"],
        ),
    ]:
        changed, log = changed.replace(class_prompt="a ball"), Log()
        for call in (nbtrain.check, lambda one, log=log: train(one, log)):
            with refused(*expected, "init_lora: "):
                call(changed)
        assert not log.stages


def test_the_plan_counts_the_files_weights(job, tmp_path):
    adapters = loras.random_adapters(tiny.stock(nbtrain.practice_model()), LOCON)
    plan = nbtrain.plan(job.replace(init_lora=loras.save_kohya(adapters, tmp_path / "k.safetensors")), "T4")
    assert plan.estimate.trainable == sum(down.numel() + up.numel() for down, up, _ in adapters.values())


def test_the_form_continues_such_an_attempt(start, tmp_path):
    _, job = start
    project = Project(tmp_path / "project")
    project.update(**job.given() | {"output": "./run"})
    train(project.begin(), Log(at_step=1))
    project.look()
    assert project.outlook().text == "Train continues attempt 1 from step 2."


def test_a_text_encoder_that_diffusers_would_misread_is_pointed_out(job, models, tmp_path):
    adapters, log = loras.random_adapters(tiny.stock(models["sd15"]), {"to_q$|[qv]_proj$": (2, 2.0)}), Log()
    run = train(
        job, log, model=models["sd15"], init_lora=loras.save_kohya(adapters, tmp_path / "k.safetensors"), **IDLE
    )
    assert 'convert("diffusers")' in log.text
    pipe = tiny.stock(run.job.model, nbtrain.Lora(run.weights, run.job.model).convert("diffusers").path)
    assert pixel_gap(tiny.stock_picture(pipe, "a ball", 0, run.job), picture(run)) <= 1

"""Textual inversion learns a word, alone or together with a LoRA."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.helpers import Log, pixel_gap, refused, train

import nbtrain
from nbtrain.loras.embeddings import embedding_beside

pytestmark = pytest.mark.usefixtures("inline")
PROMPT = "a photo of zwx, at night"


@pytest.fixture
def job(job):
    settings = {"prompt": "a photo of zwx", "trigger": "zwx", "embedding_vectors": 3, "learning_rate": 0.05}
    return job.without("rank").replace(method="embedding", **settings)


def picture(model, prompt=PROMPT, **options):
    return model.sample(prompt, 1, on_event=Log(), **options)[0]


def with_embedding(pipe, file):
    vectors = load_file(file)
    if "clip_g" not in vectors:
        pipe.load_textual_inversion(file)
        return pipe
    pipe.load_textual_inversion(vectors["clip_l"], "zwx", pipe.tokenizer, pipe.text_encoder)
    pipe.load_textual_inversion(vectors["clip_g"], "zwx", pipe.tokenizer_2, pipe.text_encoder_2)
    return pipe


@pytest.mark.parametrize("name", ["sd15", "sd21", "sdxl"])
def test_its_file_draws_the_same_in_diffusers(job, models, name):
    run = train(job, model=models[name], preview_every=4, preview_prompts=[PROMPT])
    widths = {"clip_l": 16, "clip_g": 24} if name == "sdxl" else {"zwx": 16}
    assert {key: one.shape for key, one in load_file(run.weights).items()} == {key: (3, n) for key, n in widths.items()}
    expected = tiny.stock_picture(
        with_embedding(tiny.stock(models[name]), run.weights), PROMPT, 0, run.job, width=32, height=32
    )
    assert pixel_gap(picture(run), expected) <= 1
    assert pixel_gap(run.previews[0], expected) <= 1
    assert pixel_gap(picture(run, base=True), expected) > 1
    assert pixel_gap(picture(run, "a zwxy"), picture(run, "a zwxy", base=True)) == 0


def test_it_starts_from_its_word_and_resumes_exactly(job):
    start = train(job, output="start", embedding_start="ball", embedding_vectors=1, learning_rate=1e-9, steps=1)
    pipe = tiny.stock(nbtrain.practice_model())
    first = pipe.tokenizer("ball", add_special_tokens=False).input_ids[0]
    torch.testing.assert_close(
        load_file(start.weights)["zwx"][0], pipe.text_encoder.get_input_embeddings().weight[first]
    )
    whole = train(job)
    train(job, Log(at_step=2), output="broken")
    assert load_file(whole.weights)["zwx"].equal(load_file(train(job, output="broken").weights)["zwx"])


def test_with_a_lora_each_has_its_file_and_both_are_published(job, hub):
    run = train(job, method="lora", class_prompt="a photo of ball", learning_rate=0.01)
    pipe = with_embedding(tiny.stock(nbtrain.practice_model(), run.weights), embedding_beside(run.weights))
    assert pixel_gap(picture(run), tiny.stock_picture(pipe, PROMPT, 0, run.job)) <= 1
    run.push("me/both")
    assert {"both.safetensors", "both.embedding.safetensors"} <= hub.repos["me/both"].files.keys()
    kit = run.export_civitai(on_event=Log())
    assert len(list(kit.folder.glob("*.safetensors"))) == 2


def test_another_trainers_embedding_is_called_by_its_files_name(job, models):
    learned = train(job)
    save_file({"emb_params": load_file(learned.weights)["zwx"].half()}, "my-style.safetensors")
    other = train(job.without("embedding_vectors"), method="lora", output="lora", steps=1)
    found = picture(other, PROMPT.replace("zwx", "My-Style"), base=True, loras="my-style.safetensors")
    assert pixel_gap(found, picture(learned)) <= 1
    assert pixel_gap(picture(other, base=True), picture(learned, base=True)) == 0
    shutil.copy(train(job, model=models["sdxl"], output="xl", steps=1).weights, "xl.safetensors")
    with refused("embedding_does_not_fit"):
        picture(other, loras="xl.safetensors")


def test_what_an_embedding_cannot_do_is_refused_first(job, models):
    with refused("takes_no_embedding"):
        train(job, model=models["z-image"])
    with refused("embedding_needs_trigger"):
        train(job, trigger="off")
    with refused("invalid_setting", setting="class_prompt"):
        job.replace(class_prompt="a ball")
    assert nbtrain.plan(job.replace(model="sdxl"), gpu="T4").fits


def test_zero_terminal_snr_is_for_v_prediction(job, models):
    job = job.replace(zero_terminal_snr=True, steps=1)
    assert train(job, model=models["sd21"]).record.base.ends_in_pure_noise
    with refused("needs_v_prediction"):
        train(job, model=models["sd15"], output="other")


def test_a_lora_never_loses_its_embedding_in_silence(job):
    run = train(job, method="lora", steps=2)
    lora = nbtrain.Lora(run.weights)
    assert embedding_beside(run.weights).name in lora.describe()
    copy = lora.convert("diffusers", "copy.safetensors")
    assert pixel_gap(picture(copy, steps=2), picture(lora, steps=2)) <= 1
    with refused("embedding_cannot_merge"):
        nbtrain.Lora(train(job.without("embedding_vectors"), method="lora", output="plain", steps=1).weights).merge(run)
    for alone in (shutil.copy(run.weights, "alone.safetensors"), shutil.copy(copy.path, "second.safetensors")):
        with refused("embedding_missing"):
            picture(nbtrain.Lora(alone))

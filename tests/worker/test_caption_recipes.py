from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from nbtrain_widgets import JobForm
from support import tiny
from support.helpers import Log, distance, identical, pixel_gap, refused, train, write_files

import nbtrain
from nbtrain import Job
from nbtrain.data import text_load
from nbtrain.data.photos import Photo
from nbtrain.models.describe import describe
from nbtrain.worker.devices import HOST
from nbtrain.worker.families import open_family
from nbtrain.worker.training.captions import CaptionVariants

pytestmark = pytest.mark.usefixtures("inline")
TAGS = "first, red, sks ball, snow, night"


def words(count, last="ball"):
    return "red " * (count - 1) + last


@pytest.fixture
def tagged(job):
    write_files(job.images, {"beach.txt": TAGS, "room.txt": "sks, red, a room\nsks, blue, a box"})
    return job.replace(shuffle_tags=True, tag_dropout=0.3, steps=6, batch_size=2)


def test_tags_are_shuffled_and_thinned_but_for_the_first_and_the_trigger(job):
    photo = Photo("", "", TAGS, "", (8, 8), (8, 8), trigger="sks")
    variants = CaptionVariants(job.replace(shuffle_tags=True, tag_dropout=0.25, keep_tags=1), None)
    drawn = [variants.of_draw(photo, index).split(", ") for index in range(2000)]
    counts = Counter(tag for tags in drawn for tag in tags)
    assert ({tags[0] for tags in drawn}, counts["sks ball"], len(set(map(tuple, drawn)))) == ({"first"}, 2000, 49)
    assert counts["snow"] / 2000 == pytest.approx(0.75, abs=0.03)
    several = replace(photo, other_captions=("a", "b"))
    assert {CaptionVariants(job, 0).of_draw(several, index) for index in range(30)} == {TAGS, "a", "b"}


def test_kohyas_marks_keep_tags_in_place_and_together(job):
    marked = "first, second ||| red, snow;;;night, moon ||| last"
    photo = Photo("", "", "", "", (8, 8), (8, 8), marked_captions=(marked,))
    variants = CaptionVariants(job.replace(shuffle_tags=True, tag_dropout=0.3), None)
    drawn = {variants.of_draw(photo, index) for index in range(300)}
    assert all(text.startswith("first, second, ") and text.endswith(", last") for text in drawn)
    assert all(("snow" in text) == ("night" in text) == ("snow, night" in text) for text in drawn)
    assert len(drawn) == 16  # every order of every choice of the three parts in the middle


@pytest.mark.parametrize("trains_text", [False, True])
@pytest.mark.slow
def test_varying_captions_resume_exactly(tagged, trains_text):
    job = tagged.replace(train_text_encoder=trains_text)
    unbroken = train(job, output="unbroken")
    train(job, steps=2)
    assert identical(train(job), unbroken)
    assert not identical(train(job, shuffle_tags=False, tag_dropout=0, output="plain"), unbroken)


def test_the_text_cache_is_bounded_and_in_the_plan(tagged, monkeypatch):
    numbers = describe(tagged).spec.text_numbers(describe(tagged).configs)
    monkeypatch.setattr(text_load, "CACHE_FOR_VARIANTS", 2 * 3 * numbers * 6 * 4)  # four for each photo
    train(tagged, steps=20)
    files = list(Path("cache/text").rglob("*.safetensors"))
    plan = nbtrain.plan(tagged)
    assert 7 < len(files) <= plan.estimate.texts.count == 3 * 4 + 4
    assert sum(file.stat().st_size for file in files) <= 1.02 * plan.text_cache_gib * 2**30
    monkeypatch.undo()
    plain = Job(model="sdxl", images="nowhere", output="run")
    plans = [nbtrain.plan(one, "T4") for one in (plain, plain.replace(shuffle_tags=True))]
    assert plans[1].disk_gib - plans[0].disk_gib == pytest.approx(plans[1].text_cache_gib)
    assert (0.5 < plans[1].text_cache_gib <= 2, plans[1].minutes > plans[0].minutes) == (True, True)


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_long_prompt_is_each_chunk_as_stock_diffusers_reads_it(job, models, name):
    family = open_family(describe(job.replace(model=models[name])))
    pipe = tiny.stock(models[name])
    encoders = {part: family.load(part, torch.float32, HOST) for part in family.base.spec.text_encoders}
    pieces = [words(75, "box"), words(75, "kite"), "ball"]
    ours = family.encode_text(encoders, family.tokenize([" ".join(pieces)]))
    options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    stock = [pipe.encode_prompt(piece, **options) for piece in pieces]
    assert torch.allclose(ours["states"], torch.cat([one[0] for one in stock], 1), atol=1e-5)
    assert name == "sd15" or torch.allclose(ours["pooled"], stock[0][2], atol=1e-5)


@pytest.mark.parametrize("trains_text", [False, True])
@pytest.mark.slow
def test_captions_of_any_length_share_a_pass_without_changing_each_other(job, trains_text):
    long = {"beach.png": words(100), "room.png": words(200), "night.png": words(225, "box")}
    job = job.replace(captions=long, batch_size=6, steps=2, train_text_encoder=trains_text)
    together = train(job, micro_batch=6)
    assert distance(together, train(job, micro_batch=1, output="apart")) < 2e-3
    assert not identical(together, train(job, micro_batch=6, captions=long | {"night.png": words(225)}, output="other"))


def test_samples_read_to_the_end_and_warn_of_what_they_cannot(job):
    run = train(job, steps=1)
    log = Log()
    first, second = (run.sample(words(90, last), 1, on_event=log)[0] for last in ("ball", "box"))
    assert (pixel_gap(first, second) > 0, log.text) == (True, "")
    run.sample(words(226, "kite"), 1, negative_prompt="(blue:1.3) <lora:x:1>", on_event=log)
    assert all(text in log.text for text in ("225 tokens", '"kite"', '"<lora:x:1>"'))
    assert "blue" not in log.text


def test_clip_skip_is_an_earlier_layer_through_the_last_norm(job, models):
    job = job.replace(model=models["sd15"], clip_skip=2, steps=1, train_text_encoder=True)
    run = train(job)
    pipe = tiny.stock(models["sd15"])

    def states(text):
        ids = pipe.tokenizer(text, padding="max_length", return_tensors="pt").input_ids
        encoder = getattr(pipe.text_encoder, "text_model", pipe.text_encoder)
        return encoder.final_layer_norm(encoder(ids, output_hidden_states=True).hidden_states[-2])

    stock = tiny.stock_picture(pipe, None, 0, job, prompt_embeds=states("a ball"), negative_prompt_embeds=states(""))
    assert pixel_gap(run.sample("a ball", 1, base=True, on_event=Log())[0], stock) <= 1
    with refused("no_clip_layers", "clip_skip"):
        nbtrain.plan(job.replace(model="flux1", train_text_encoder=False))


def test_epochs_count_the_photos_with_their_repeats(job):
    job = job.replace(epochs=1.5, repeats=2, batch_size=4)
    assert nbtrain.plan(job).job.steps == train(job).step == 5
    assert (train(job, epochs=2).resumed_from, train(job, steps=7).step) == (5, 7)
    for length in ({"epochs": 1}, {"steps": 3}) * 2:
        assert JobForm("project", model="practice", **length).job.given().keys() & {"steps", "epochs"} == length.keys()
    with refused("invalid_setting", "epochs", setting="steps"):
        Job(model="sd15", images="a", output="b", steps=5, epochs=1)


def test_previews_take_a_negative_prompt(job):
    run = train(job, steps=1, preview_every=1, preview_negative_prompt="a red box")
    [preview] = run.previews
    gaps = [
        pixel_gap(preview, run.sample(job.prompt, 1, negative_prompt=one, on_event=Log())[0])
        for one in ("a red box", None)
    ]
    assert gaps[0] <= 1 < gaps[1]

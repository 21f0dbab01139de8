"""The practice model learns, as judged from its pixels."""

import random
from dataclasses import replace

import pytest
from PIL import Image
from support.helpers import Log, command, train

import nbtrain
from nbtrain.practice import judge, world
from nbtrain.practice.demo import NEW_SCENES, PHOTO_SCENES

SUBJECT = world.SUBJECTS[0]
SEEDS = 32


def share(run, prompt, scene=None, **options):
    pictures = run.sample(prompt, SEEDS, on_event=Log(), **options)
    return sum(judge.shows(one, SUBJECT) and scene in (None, judge.scene_of(one)) for one in pictures) / SEEDS


def test_the_judge_knows_the_subject_from_its_lookalikes():
    lookalikes = [
        replace(SUBJECT, **{part: value})
        for part, value in (
            ("shape", "box"),
            ("colour", "blue"),
            ("marking", "cross"),
            ("marking", "plain"),
            ("marking_colour", "orange"),
        )
    ]
    for seed, scene in enumerate(world.SCENES):
        drawn = [world.draw(toy, scene, random.Random(seed)) for toy in (SUBJECT, *lookalikes)]
        assert [judge.shows(picture, SUBJECT) for picture in drawn] == [True] + [False] * len(lookalikes)
        assert judge.scene_of(drawn[0]) == scene


def test_the_base_model_was_never_shown_a_subject():
    rng = random.Random(0)
    assert not {world.random_toy(rng) for _ in range(20_000)} & set(world.SUBJECTS)
    assert not set(NEW_SCENES) & set(PHOTO_SCENES)


def test_it_is_small_and_follows_a_prompt_in_stock_diffusers_with_default_arguments():
    import diffusers
    import torch

    assert sum(file.stat().st_size for file in nbtrain.practice_model().rglob("*")) <= 12e6
    pipe = diffusers.DiffusionPipeline.from_pretrained(nbtrain.practice_model())
    torch.manual_seed(0)
    [picture] = pipe("a photo of a red ball with a white star on the beach").images
    assert (picture.size, judge.scene_of(picture)) == ((64, 64), "beach")
    assert judge.shows(picture, world.Toy("ball", "red", "star", "white"))
    text = "sks ñandú 犬 🐕 42"
    assert pipe.tokenizer.unk_token_id not in pipe.tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.slow(takes_minutes=True)
def test_the_demo_learns_its_subject_and_prior_preservation_protects_the_class(inline, capsys):
    code, result, _ = command(capsys, "demo", "--output", "demo")
    assert (code, result["class_images"]["generated"]) == (0, 64)
    assert Image.open(result["sheet"]).height > 600
    run = nbtrain.Run(result["run"])
    job = run.job
    without_prior = train(nbtrain.practice_job("plain"), class_prompt=None, preview_every=0)
    shares = {
        "before": share(run, job.prompt, base=True),
        "after": share(run, job.prompt),
        **{scene: share(run, f"{job.prompt} {world.SCENES[scene][0]}", scene) for scene in NEW_SCENES},
        "class": share(run, job.class_prompt),
        "class without prior": share(without_prior, job.class_prompt),
    }
    print(shares)
    assert shares["before"] <= 0.1
    assert shares["after"] >= 0.8
    assert min(shares[scene] for scene in NEW_SCENES) >= 0.7
    assert shares["class"] <= 0.15
    assert shares["class without prior"] >= shares["class"] + 0.4


@pytest.mark.slow
def test_the_fast_recipe_learns_it_and_protects_the_class_without_class_images(inline):
    run = train(nbtrain.practice_job("fast", recipe="fast"), preview_every=0)
    assert (run.step, run.class_images["generated"]) == (200, 0)
    assert min(share(run, f"{run.job.prompt} {world.SCENES[scene][0]}", scene) for scene in NEW_SCENES) >= 0.7
    assert share(run, run.job.class_prompt) <= 0.15
    toys = run.sample(run.job.class_prompt, 8, on_event=Log())
    assert len({judge.scene_of(picture) for picture in toys}) >= 3

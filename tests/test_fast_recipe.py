"""`recipe = "fast"`: its defaults, its draws, its plans, and its runs."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
from support.helpers import Log, encoded, identical, learned, noise_png, quadrants, train, write_files

import nbtrain
from nbtrain import Job, Run, UserError, events
from nbtrain.data.photos import Photo
from nbtrain.events import Stage
from nbtrain.settings import fast_recipe
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.model import TrainingModel

CHOSEN = {"prior_teacher", "prior_every", "prior_weight", "num_class_images", "stratified_timesteps"}
CHOSEN |= {"learning_rate", "steps", "ema"}


def dog(**settings):
    return Job(**{"model": "sd15", "images": "photos", "output": "run", "class_prompt": "a dog"} | settings)


def chosen(job):
    return job.model_dump(include=CHOSEN) | {"optimizer": job.first_optimizer}


def photos(count):
    return write_files("photos", {f"{index}.png": noise_png(index) for index in range(count)})


def draws(job, steps, class_images=16):
    def some(prefix, count):
        return [Photo("", f"{prefix}{n}", "", "", (64, 64), (64, 64), class_prompt="a dog") for n in range(count)]

    source = Draws(job, some("photo", 5), {"a dog": some("class", class_images)})
    return [source.step(number) for number in range(steps)]


def test_classic_is_the_default_and_fast_changes_only_defaults():
    assert chosen(dog()) == {
        **{"prior_teacher": False, "prior_every": 4, "prior_weight": 2, "num_class_images": 25},
        **{"stratified_timesteps": False, "learning_rate": 1e-4, "steps": 800, "optimizer": "adamw"},
        "ema": False,
    }
    assert chosen(dog(recipe=" Fast")) == {
        **{"prior_teacher": True, "prior_every": 4, "prior_weight": 8, "num_class_images": 0},
        **{"stratified_timesteps": True, "learning_rate": 4e-4, "steps": 300, "optimizer": "muon"},
        "ema": True,
    }
    assert chosen(dog(recipe="fast", **chosen(dog()))) == chosen(dog())
    assert dog(recipe="fast", prior_teacher=False).num_class_images == 25
    assert dog(recipe="fast", prior_every=1).prior_weight == 2
    assert dog(recipe="fast", optimizer="prodigy").learning_rate == 1


def test_the_recipe_names_all_that_it_decides():
    fast, classic = (dog(recipe=recipe).model_dump() for recipe in ("fast", "classic"))
    assert {name for name in fast if fast[name] != classic[name]} <= {"recipe", "preview_every", *fast_recipe.SETTINGS}


def test_only_the_teacher_can_do_without_class_images():
    with pytest.raises(UserError) as caught:
        dog(num_class_images=0)
    assert [finding.setting for finding in caught.value.findings] == ["num_class_images"]


def test_a_full_fine_tune_has_one_recipe():
    assert chosen(dog(recipe="fast", method="full")) == chosen(dog(method="full"))
    with pytest.raises(UserError) as caught:
        dog(method="full", optimizer="muon")
    assert [finding.setting for finding in caught.value.findings] == ["optimizer"]


@pytest.mark.parametrize(
    ("settings", "count", "expected"),
    [
        ({}, 1, (260, 4, 4)),
        ({}, 15, (400, 8, 8)),
        ({}, 130, (1000, 16, 16)),
        ({"model": "flux2-klein"}, 15, (400, 32, 32)),
        ({"steps": 7, "alpha": 2}, 15, (7, 8, 2)),
        ({"rank": 2, "epochs": 2}, 15, (30, 2, 2)),
        ({"excluded": ["0.png"]}, 15, (390, 4, 4)),
        ({"recipe": "classic"}, 15, (800, 4, 4)),
    ],
)
def test_steps_and_rank_follow_the_photos_unless_they_are_given(settings, count, expected):
    photos(count)
    job = nbtrain.plan(dog(**{"recipe": "fast"} | settings), gpu="T4").job
    assert (job.steps, job.rank, job.alpha) == expected


@pytest.mark.parametrize(("batch", "accumulation"), [(1, 1), (3, 1), (1, 5), (4, 2)])
def test_every_fourth_photo_brings_a_class_image_and_all_of_those_get_their_turn(batch, accumulation):
    job = dog(recipe="fast", batch_size=batch, gradient_accumulation=accumulation)
    steps, each = draws(job, 64), batch * accumulation
    of_class = [draw for step in steps for draw in step if draw.is_class_image]
    assert list(Counter(draw.photo.file for draw in of_class).values()) == [each] * 16
    assert {draw.weight for draw in of_class} == {8 / each}
    assert max(map(len, steps)) == job.images_per_step


def test_without_class_images_the_photo_comes_again_under_the_class_prompt():
    pairs = [step for step in draws(dog(recipe="fast"), 80, class_images=0) if len(step) == 2]
    assert all((again.photo.file, again.caption) == (first.photo.file, "a dog") for first, again in pairs)
    assert (len(pairs), len({again.photo.file for _, again in pairs})) == (20, 5)


@pytest.mark.parametrize("of_class", [False, True])
def test_any_ten_draws_in_a_row_cover_the_noise_levels(of_class):
    levels = [one.level for step in draws(dog(recipe="fast"), 400) for one in step if one.is_class_image == of_class]
    for start in range(len(levels) - 10):
        assert max(b - a for a, b in itertools.pairwise([0, *sorted(levels[start : start + 10]), 1])) < 0.15
    assert draws(dog(recipe="fast", seed=1), 1)[0][of_class].level != levels[0]


@pytest.mark.parametrize("model", ["sd15", "sd21", "sdxl", "flux2-klein"])
def test_it_is_planned_to_fit_a_t4_in_under_half_the_time(model):
    fast, classic = (nbtrain.plan(dog(model=model, recipe=recipe), gpu="T4") for recipe in ("fast", "classic"))
    assert (fast.fits, fast.settings["optimizer"]) == (True, "muon")
    assert fast.minutes < classic.minutes / 2
    published = nbtrain.plan(dog(model=model, prior_every=1), gpu="T4")
    assert fast.step_seconds < published.step_seconds / 1.25
    assert "this plan is for 5" in repr(fast) and f"300 steps at rank {fast.job.rank}" in repr(fast)
    assert nbtrain.plan(fast.job.replace(**fast.settings), gpu="T4").settings == fast.settings


def test_a_tight_card_never_takes_muon_away():
    job = dog(model="sdxl", recipe="fast", rank=128, targets="attention", quantize="none")
    plans = [nbtrain.plan(job, gpu=size) for size in (6, 8, 10)]
    assert {plan.settings["optimizer"] for plan in plans} == {"muon"}
    assert [plan.fits for plan in plans] == [False, True, True]


@pytest.mark.usefixtures("inline")
class TestRuns:
    @pytest.fixture
    def job(self, job):
        settings = {name: value for name, value in job.given().items() if name != "num_class_images"}
        return Job(**settings | {"recipe": "fast", "class_prompt": "a ball", "steps": 6})

    def test_it_makes_no_class_images_unless_it_is_given_a_number(self, job):
        assert "needs no class images" in repr(nbtrain.cache_priors(job, Log()))
        plain, counted = train(job, log := Log()), train(job, num_class_images=2, output="counted")
        assert [run.class_images["generated"] for run in (plain, counted)] == [0, 2]
        assert Stage.CLASS_IMAGES not in log.stages
        assert identical(plain, train(job, generate_class_images=False, output="again"))
        assert not identical(plain, train(job, prior_weight=0, output="unprotected"))

    def test_your_own_class_images_are_used_and_not_added_to(self, job):
        job = job.replace(class_images=write_files("mine", {"a.png": noise_png(1), "b.png": noise_png(2)}))
        assert len(nbtrain.cache_priors(job, Log())) == 2
        assert train(job).class_images == {"generated": 0, "reused": 2}

    def test_the_teacher_sees_all_of_a_masked_photo(self, job, monkeypatch):
        half = encoded(quadrants([(0, 0, 0), (255, 255, 255)] * 2, (64, 64)))
        write_files("masks", {file.name: half for file in Path(job.images).iterdir()})
        seen, forward = [], TrainingModel.forward
        monkeypatch.setattr(TrainingModel, "forward", lambda model, batch: seen.append(batch) or forward(model, batch))
        train(job, masks="masks", steps=1)
        assert seen[-1].mask.mean((1, 2, 3)).tolist() == pytest.approx([0.5, 1], abs=0.05)

    @pytest.mark.parametrize(
        ("family", "settings"),
        [
            ("sd15", {"train_text_encoder": True, "dora": True, "conv_rank": 2, "precision": "fp16"}),
            ("sdxl", {"offload_optimizer": True, "batch_size": 3, "ema": False}),
            ("flux2-klein", {}),
            ("flux1", {"num_class_images": 2}),
        ],
    )
    @pytest.mark.slow
    def test_every_family_learns_and_continues_bit_for_bit(self, job, models, family, settings):
        job = job.replace(model=models[family], **settings)
        assert train(job, Log(at_step=2)).step == 3
        resumed = train(job)
        assert (resumed.record.plan["optimizer"], resumed.resumed_from) == ("muon", 3)
        assert learned(resumed).any()
        assert identical(resumed, train(job, output="unbroken"))

    def test_a_run_keeps_the_steps_and_rank_that_its_photos_gave_it(self, monkeypatch):
        job = Job(model="practice", images=photos(50), prompt="sks", output="run", recipe="fast", preview_every=0)
        log = Log(at_step=1)
        stopped = train(job, log)
        assert (log.of(events.Step)[0].total, stopped.job.rank, Run("run").job.steps) == (640, 16, 640)
        assert not {"steps", "rank"} & {*stopped.record.given, *stopped.job.given()}
        assert stopped.job.replace(recipe="classic") == job.anchored().replace(recipe="classic")
        monkeypatch.setattr("nbtrain.settings.fast_recipe._STEPS_PER_PHOTO", 1)
        monkeypatch.setattr("nbtrain.settings.fast_recipe._RANK_FROM_PHOTOS", {1: 32})
        resumed = train(job, Log(at_step=3))
        assert (resumed.resumed_from, resumed.job.steps, resumed.job.rank) == (2, 640, 16)

    @pytest.mark.parametrize(
        ("before", "after", "message"),
        [
            ({}, {"recipe": "classic"}, "recipe: 'fast' -> 'classic'"),
            ({"recipe": "classic"}, {}, "recipe: 'classic' -> 'fast'"),
            ({}, {"prior_teacher": False}, "changes:\n.*prior_teacher: True -> False"),
            ({}, {"optimizer": "adamw"}, "optimizer: 'auto' -> 'adamw'"),
            ({"optimizer": "adamw8bit"}, {}, "optimizer: 'adamw8bit' -> 'auto'"),
        ],
    )
    def test_a_run_cannot_change_its_recipe_or_its_kind_of_optimizer(self, job, before, after, message):
        train(job, steps=1, **before)
        with pytest.raises(UserError, match=message):
            train(job, **after)

    @pytest.mark.parametrize("settings", [{}, {"recipe": "classic", "optimizer": "prodigy", "learning_rate": 1}])
    def test_its_file_gives_the_recipe_and_the_optimizer_back(self, job, settings):
        run = train(job, steps=1, **settings)
        theirs, imported = chosen(run.job), chosen(Job.from_recipe(run.weights))
        assert all(imported[name] == theirs[name] for name in ("optimizer", "learning_rate", "ema", "prior_every"))

    def test_naming_the_optimizer_that_it_has_is_no_change(self, job):
        train(job, steps=1)
        assert train(job, optimizer="muon").resumed_from == 1

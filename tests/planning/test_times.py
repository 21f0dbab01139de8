"""The minutes that a plan adds up, for a default job with a class prompt on a T4."""

import pytest
from support.helpers import noise_png, train, write_files

import nbtrain

WAITS = ("install", "download", "loading")


def planned(model, **settings):
    job = nbtrain.Job(model=model, images="photos", output="run", prompt="a sks dog", class_prompt="a dog", **settings)
    return nbtrain.plan(job, gpu="T4")


@pytest.mark.parametrize(("model", "most"), [("sd15", 6.1), ("sdxl", 45.1), ("flux2-klein", 56), ("z-image", 81)])
def test_the_work_takes_at_most_these_minutes_and_the_waits_come_on_top(model, most):
    plan = planned(model)
    waits = [plan.times[name] for name in WAITS]
    assert plan.job.steps == 800
    assert min(waits) > 0
    assert plan.minutes - sum(waits) <= most


@pytest.mark.parametrize("model", ["sd15", "sdxl", "flux2-klein", "z-image", "krea2-turbo"])
@pytest.mark.parametrize("settings", [{}, {"recipe": "fast"}, {"preview_prompts": ["a", "b", "c"]}])
def test_previews_take_at_most_a_tenth(model, settings):
    plan = planned(model, **settings)
    assert 0 < plan.times["previews"] <= plan.minutes / 10


def test_a_weight_that_is_given_is_for_a_prior_in_every_step():
    job = planned("sd15", prior_weight=1).job
    assert (job.prior_every, job.num_class_images) == (1, 100)
    assert planned("sd15", prior_weight=1, prior_every=4).job.prior_every == 4


def test_only_the_class_images_that_are_lacking_take_time():
    write_files("photos", {f"{index}.png": noise_png(index) for index in range(5)})
    write_files("own", {f"{index}.png": noise_png(100 + index) for index in range(20)})
    usual = planned("sd15").times["class images"]
    assert planned("sd15", class_images="own").times["class images"] == pytest.approx(usual / 5)
    assert planned("sd15", class_images="own", generate_class_images=False).times["class images"] == 0


def test_this_machine_waits_for_no_install_and_downloads_only_once(job, inline, hub, tmp_path):
    hub.publish(name := f"maker/{tmp_path.name}", nbtrain.practice_model())
    job = job.replace(model=name, steps=1)
    before = nbtrain.plan(job).times
    train(job)
    assert before["install"] == 0
    assert nbtrain.plan(job).times["download"] < before["download"] / 20

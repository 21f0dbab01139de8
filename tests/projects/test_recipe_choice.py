"""Which recipe a project starts on, and what follows from changing it."""

from pathlib import Path

import pytest
from support.helpers import Log, noise_png, train, write_files

import nbtrain
from nbtrain import Job
from nbtrain.projects.project import Project


def opened(folder="new", **arguments):
    project = Project(folder)
    project.settings.take_arguments(arguments)
    project.look()
    return project


@pytest.mark.parametrize(
    ("arguments", "recipe"),
    [
        ({}, "classic"),
        ({"model": "sdxl", "steps": 100}, "classic"),
        ({"learning_rate": 1e-4}, "classic"),
        ({"learning_rate": 1e-4, "recipe": "fast"}, "fast"),
        ({"method": "full"}, "classic"),
    ],
)
def test_a_new_project_starts_on_classic_unless_its_cell_asks_for_fast(arguments, recipe):
    assert [opened(**arguments).job().recipe, opened(**arguments).job().recipe] == [recipe, recipe]
    assert Job.load("new/job.toml").recipe == recipe


def test_a_choice_outlasts_the_cell():
    opened().update(recipe="fast")
    assert opened().job().recipe == "fast"


def test_a_folder_with_a_job_file_or_a_run_stays_classic(job, inline):
    job.save("with a file/job.toml")
    train(job, output="with a run/run", steps=1)
    assert [opened(folder).job().recipe for folder in ("with a file", "with a run")] == ["classic", "classic"]


@pytest.mark.parametrize("kind", ["style", "captioned"])
def test_a_kind_leaves_steps_and_rank_to_the_recipe_and_the_photos(kind):
    def settled():
        job = project.resolved.job
        return job.steps, job.rank, job.flip

    write_files("new/photos", {f"{n}.png": noise_png(n) for n in range(60)} | {"0.txt": "a cat"})
    project = opened(kind=kind, recipe="fast", prompt="a picture in zwx style")
    assert settled() == (850, 16, False)
    project.update(recipe="classic")
    assert settled() == (600, 4, False)
    loaded = project.job().replace(recipe="fast")
    loaded.save("mine.toml")
    project.load("mine.toml")
    assert project.job() == loaded


def test_sdxl_with_the_fast_recipe_is_planned_at_half_an_hour_on_a_t4():
    write_files("new/photos", {f"{index}.png": noise_png(index) for index in range(20)})
    project = opened(model="sdxl", class_prompt="a photo of dog", recipe="fast")
    plan = nbtrain.plan(project.begin(), gpu="T4")
    assert (plan.fits, plan.job.steps, plan.minutes <= 30) == (True, 450, True)


def test_the_other_recipe_is_another_attempt_and_a_finished_one_is_known(project, inline, monkeypatch):
    monkeypatch.setattr("nbtrain.settings.fast_recipe.steps_for", lambda photos, is_practice: photos)
    project.update(preview_every=0, recipe="fast")
    assert nbtrain.train(project.begin(), Log()).step == 2
    project.look()
    assert project.outlook().text.startswith("Attempt 1 has finished")
    project.update(recipe="classic")
    assert Path(project.job().output).name == "run-2"
    assert "recipe: 'fast' -> 'classic'" in project.outlook().text
    project.update(recipe="fast")
    assert Path(project.job().output).name == "run"

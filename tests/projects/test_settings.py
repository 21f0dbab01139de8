"""The latest change wins, wherever it was made."""

from pathlib import Path

import pytest
from support.helpers import noise_png, refused, write_files

import nbtrain
from nbtrain import Job
from nbtrain.projects.project import Project


def cell(**arguments):
    project = Project("my corgi")
    project.settings.take_arguments(arguments)
    return project


def edit_by_hand(old, new):
    file = Path("my corgi/job.toml")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def captions(project):
    project.look()
    return [photo.caption for photo in nbtrain.check(project.folder / "job.toml").photos]


def test_a_cell_wins_when_it_changes_and_not_when_it_runs_again(project):
    assert cell(steps=10, rank=2).job().steps == 10
    project.update(steps=20)
    assert cell(steps=10, rank=2).job().steps == 20
    assert project.settings.overruled_arguments() == {"steps": (10, 20)}
    edit_by_hand("rank = 2", "rank = 3")
    job = cell(steps=30, rank=2, name="zwx").job()
    assert (job.steps, job.rank, job.prompt, project.job()) == (30, 3, "a photo of zwx dog", job)
    with refused("invalid_setting", '"steps"', setting="stpes"):
        cell(stpes=5)
    assert project.job() == job


def test_a_hand_edit_is_taken_over_shown_and_left_as_it_is(project):
    edit_by_hand('"a photo of sks dog"', '"a painting of zwx cat"  # mine')
    edit_by_hand('"a photo of dog"', '"a painting of cat"')
    text = Path("my corgi/job.toml").read_text()
    assert project.begin().prompt == "a painting of zwx cat"
    assert project.settings.draft.answers() == {"kind": "subject", "name": "zwx", "category": "cat"}
    assert Path("my corgi/job.toml").read_text() == text
    project.answer("category", "lion")
    assert (project.job().prompt, project.job().class_prompt) == ("a painting of zwx lion", "a painting of lion")


@pytest.mark.parametrize(("prompt", "kind"), [("a picture in zwx style", "style"), (None, "captioned")])
def test_a_loaded_job_shows_its_own_kind_and_keeps_its_own_defaults(project, prompt, kind):
    job = Job(model="practice", images="my corgi/photos", prompt=prompt, output="my corgi/run").anchored()
    job.save("my corgi/other.toml")
    project.load("other.toml")
    assert (project.settings.draft.kind, project.settings.job) == (kind, job)
    Path("my corgi").rename("moved")
    assert Project("moved").settings.job.images == str(Path("moved/photos").absolute())


def test_a_hand_edit_with_a_mistake_is_reported_and_never_lost(project):
    edit_by_hand("model =", "steps = [\nmodel =")
    with refused("unreadable_job_file", "TOML"):
        cell(model="practice").job()
    assert "steps = [" in Path("my corgi/job.toml").read_text()
    project.update(steps=7)
    assert "steps = [" in Path("my corgi/job.toml").read_text()
    project.settings.set_job_file_aside()
    assert (project.job().steps, "steps = [" in Path("my corgi/job-with-a-mistake.toml").read_text()) == (7, True)


def test_a_new_name_replaces_the_old_one_everywhere_even_by_way_of_none(project):
    project.update(prompt="sks dog, a photo", preview_prompts=["tasks of sks"])
    project.edit_captions({"a.png": "SKS dog, awake"})
    project.answer("category", "corgi")
    project.answer("name", "zwx")
    assert captions(project) == ["zwx corgi, awake", "zwx dog, asleep"]
    assert (project.job().prompt, project.job().preview_prompts) == ("zwx corgi, a photo", ("tasks of zwx",))
    for name in ("", "ohwx"):
        project.answer("name", name)
        project.look()
    assert captions(project) == ["ohwx corgi, awake", "ohwx dog, asleep"]
    assert Path("my corgi/photos/b.txt").read_text() == "sks dog, asleep"


def test_what_made_one_model_fit_goes_with_that_model(project):
    project.update(model="flux1", resolution=768)
    project.fit({"quantize": "nf4", "resolution": 512})
    project.update(steps=5)
    assert project.settings.job.quantize == "nf4"
    project.update(model="sd15")
    assert (project.settings.job.quantize, project.settings.job.resolution) == ("auto", 768)


def test_a_problem_is_put_to_its_own_field_and_goes_when_it_is_mended(project):
    def problems():
        project.look()
        return list(project.problems())

    project.update(class_images="./others")
    assert problems() == ["class_images"]
    write_files("my corgi/others", {"c.png": noise_png(3)})
    assert problems() == []
    Path("my corgi/photos/b.txt").unlink()
    project.answer("name", "")
    assert problems() == ["name"]


@pytest.mark.parametrize("typed", ["1.000", "1,000", "1 000"])
def test_a_count_with_a_separator_is_thousands(project, typed):
    project.update(steps=typed, prior_weight="1.000")
    assert (project.job().steps, project.job().prior_weight) == (1000, 1)
    edit_by_hand("steps = 1000", "steps = 2.000  # more\nguidance = 2.500")
    assert (project.job().steps, project.job().guidance) == (2000, 2.5)


def test_a_slip_in_name_or_class_damages_nothing_that_was_typed(project):
    project.update(prompt="my sks dog", class_prompt="a dog on grass")
    project.edit_captions({"a.png": "sks dog by a dog bowl"})
    for question, value in (("name", "dog"), ("name", "rex"), ("name", ""), ("category", ""), ("category", "cat")):
        project.answer(question, value)
        project.look()
    assert (project.job().prompt, project.job().class_prompt) == ("my rex cat", "a cat on grass")
    assert captions(project) == ["rex cat by a dog bowl", "rex cat, asleep"]


def test_a_cells_captions_leave_those_of_the_grid(project):
    cell(captions={"a.png": "sks one"})
    project.edit_captions({"b.png": "sks typed"})
    assert cell(captions={"a.png": "sks two"}).job().captions == {"a.png": "sks two", "b.png": "sks typed"}


@pytest.mark.parametrize("wrong", [{"output": "photos"}, {"output": "x" * 300}, {"init_lora": "none.safetensors"}])
def test_no_attempt_is_promised_that_train_would_refuse(project, wrong):
    project.update(**wrong)
    project.look()
    assert (project.problems().keys(), project.outlook()) == (wrong.keys(), None)


def test_an_argument_that_was_taken_out_applies_when_it_is_written_again(project):
    cell(steps=150)
    assert cell().job().steps == 150
    project.update(steps=400)
    assert cell(steps=150).job().steps == 150


def test_a_hand_edit_outlasts_a_later_mistake_in_the_file(project):
    edit_by_hand("model =", "steps = 222\nmodel =")
    cell()
    edit_by_hand("model =", "flipp = true\nmodel =")
    cell().update(rank=8)
    assert (project.problems().keys(), project.unknown_settings()) == ({"flipp"}, ["flipp"])
    project.settings.apply({"flipp": None})
    assert (project.job().steps, project.job().rank) == (222, 8)
    assert project.job() == Job.load("my corgi/job.toml")


def test_one_wrong_field_holds_up_nothing_else(project):
    project.update(steps="many")
    project.update(rank=8, learning_rate=-1)
    project.edit_captions({"a.png": "sks dog, awake"})
    project.exclude("b.png")
    assert project.problems().keys() == {"steps", "learning_rate"}
    assert (project.shown.job.rank, [item.caption for item in project.shown.data.items]) == (8, ["sks dog, awake"])
    saved = Job.load("my corgi/job.toml")
    assert (saved.rank, saved.excluded, saved.captions) == (8, ("b.png",), {"a.png": "sks dog, awake"})


@pytest.mark.parametrize("way", ["file", "cell"])
def test_what_made_a_model_fit_goes_however_the_model_changes(project, way):
    project.update(model="flux1")
    project.fit({"quantize": "nf4", "resolution": 512})
    if way == "file":
        edit_by_hand('"flux1"', '"sd15"')
    else:
        cell(model="sd15")
    assert project.settings.job.given().keys().isdisjoint({"quantize", "resolution"})
    assert Job.load("my corgi/job.toml") == project.settings.job


def test_undoing_an_import_leaves_later_changes(project):
    project.update(steps=7, seed=1)
    _, undo = project.take_recipe("train_network.py --pretrained_model_name_or_path practice --network_dim 32")
    project.update(seed=5)
    project.edit_captions({"a.png": "sks dog, later"})
    undo()
    job = project.job()
    assert (job.steps, job.seed, job.captions, "rank" in job.given()) == (7, 5, {"a.png": "sks dog, later"}, False)


def test_a_style_stays_a_style_when_its_prompt_is_reworded(project):
    project.answer("kind", "style")
    edit_by_hand("a picture in sks style", "a watercolour by sks")
    job = cell().job()
    assert (project.settings.draft.kind, job.prompt, job.class_prompt) == ("style", "a watercolour by sks", None)


def test_comments_outlast_every_change_in_the_form(project):
    edit_by_hand("model =", "# why this model\nsteps = 9  # short\nrank = 2  # small\nmodel =")
    project.update(steps=10, rank=None, seed=3)
    project.edit_captions({"a.png": "sks dog # 1"})
    project.answer("name", "zwx")
    text = Path("my corgi/job.toml").read_text()
    assert all(comment in text for comment in ("# why this model", "steps = 10  # short", "small"))
    assert project.job() == Job.load("my corgi/job.toml")

"""A program written against a release keeps working, and what a release stored opens whole and resumes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from nbtrain_widgets import Dashboard, JobForm
from support import interface
from support.helpers import Log, command, identical, refusal, tensors, train, write_files

import nbtrain
from nbtrain import Job, Run, events
from nbtrain.core.default_sources import Default
from nbtrain.core.files import digest
from nbtrain.settings import defaults, methods

RELEASES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))
NEVER_DOCUMENTED = {f"nbtrain.Job.{name}" for name in ("for_family", "follows_photos", "for_photos", "has_pairs")}


@pytest.fixture(params=RELEASES, ids=lambda file: file.name.partition(".")[0])
def released(request, tmp_path):
    """What `released/record.py` recorded, moved to another machine."""
    shutil.unpack_archive(request.param, tmp_path / "released", filter="data")
    return tmp_path / "released"


@pytest.fixture
def format_1(tmp_path):
    shutil.unpack_archive(RELEASES[0].with_name("a3c63fc.tar.xz"), tmp_path / "released", filter="data")
    return tmp_path / "released"


@pytest.fixture
def format_2(tmp_path):
    shutil.unpack_archive(RELEASES[0].with_name("abc0d08.tar.xz"), tmp_path / "released", filter="data")
    return tmp_path / "released"


def without_reading(settings):
    """CHANGELOG.md has the upgrade step for this setting."""
    return {name: value for name, value in settings.items() if name != "reading"}


@pytest.fixture
def change_the_defaults(monkeypatch):
    def change():
        monkeypatch.setitem(methods.LORA.defaults, "checkpoint_minutes", Default(9.0, ""))
        monkeypatch.setitem(defaults.SHARED, "batch_size", Default(3, ""))
        monkeypatch.setitem(defaults.FOR_PRACTICE, "guidance", Default(9.0, ""))
        monkeypatch.setitem(defaults.FOR_PRACTICE, "steps", Default(77, ""))
        monkeypatch.setattr("nbtrain.models.base.Base.resolution", 32)

    return change


def gap(run, released_weights):
    """From what the release ended with, relative to how far the run has come since it was stopped."""
    file = run.weights if run.weights.is_file() else next(run.weights.glob("unet/*.safetensors"))
    earlier = run.export(run.resumed_from, on_event=Log())
    earlier = earlier if earlier.is_file() else next(earlier.glob("unet/*.safetensors"))
    ours, theirs, start = (
        torch.cat([value.flatten() for _, value in sorted(tensors(one).items())])
        for one in (file, released_weights, earlier)
    )
    assert tensors(file).keys() == tensors(released_weights).keys()
    return float((ours - theirs).norm() / (theirs - start).norm())


def test_every_name_takes_what_it_took(released):
    today = interface.signatures()
    for name, before in json.loads((released / "interface.json").read_text())["signatures"].items():
        if name in NEVER_DOCUMENTED:
            continue
        now = today[name]
        if name != "nbtrain.UserError":  # it had Exception's own constructor, which has no signature
            assert (now is None) == (before is None), name
        if before:
            assert now[: len(before)] == before, name
            assert all("=" in added or added.startswith("*") for added in now[len(before) :]), name


def test_every_setting_and_flag_is_still_there(released):
    before = json.loads((released / "interface.json").read_text())
    settings = without_reading(before["settings"])
    assert Job(**settings).model_dump(mode="json").items() >= settings.items()
    for name, options in before["commands"].items():
        assert interface.commands()[name].items() >= options.items(), name


def test_the_commands_json_keeps_its_keys(released, inline, capsys):
    job, run = released / "project/job.toml", released / "project/whole"
    expected = {
        ("check", job): "images skipped warnings sheet",
        ("plan", job): "fits peak_gib ram_gib settings reasons stages budget_gib disk_gib download_gib minutes duration"
        " mirrored_gib minutes_at_risk nearest advice hardware",
        ("train", job): "run weights step finished resumed_from exact processes class_images",
        ("sample", run, "--prompt", "a ball"): "images",
        ("export", run): "weights",
        ("push", run, "me/ball", "--dry-run"): "url files",
        ("doctor",): "ok checks",
    }
    for arguments, keys in expected.items():
        code, result, errors = command(capsys, *arguments)
        assert (code, set(keys.split()) - result.keys()) == (0, set()), errors


def test_stages_are_still_their_words(job, inline):
    train(job, log := Log())
    assert events.Progress("training", 0, 4) in log
    assert json.loads(events.Progress(events.Stage.CLASS_IMAGES).to_json())["stage"] == "class images"
    assert nbtrain.plan(job).stages["training"] > 0
    dashboard = Dashboard()
    dashboard(events.Progress("a stage of my own"))
    assert "A stage of my own" in dashboard._repr_html_()


def test_a_project_opens_in_the_form_and_its_run_ends_as_it_would_have(released, inline):
    form = JobForm(released / "project")
    job = form.ready_job()
    assert (job.prompt, job.class_prompt) == ("a photo of zwx ball", "a photo of ball")
    assert job.captions == {"beach.png": "zwx ball on the beach"}
    assert job == Job.load(released / "project/job.toml")
    stopped = Run(job.output).step
    run = train(job)
    assert (run.resumed_from, run.record.exact) == (stopped, True)
    assert gap(run, released / "project/unbroken.safetensors") < 0.02


def test_a_run_that_is_read_differently_today_names_the_difference_and_goes_on_from_its_weights(format_1, inline):
    job = Job.load(format_1 / "project/job.toml")
    write_files(job.images, {"room.json": '{"caption": "zwx ball in a room"}'})  # that release read no such file
    assert [(finding.code, finding.file) for finding in refusal(train, job)] == [("caption_changed", "room.png")]
    assert Path(JobForm(format_1 / "project").job.output).name == "run-2"
    assert train(job, output="on", init_lora=Run(job.output).weights, steps=1).finished
    run = train(job, captions=job.captions | {"room.png": job.prompt})
    assert gap(run, format_1 / "project/unbroken.safetensors") < 0.02


@pytest.mark.parametrize("case", ["fast", "sdxl", "z-image", "one-folder", "found-pairs"])
def test_a_run_that_rests_on_earlier_defaults_or_guesses_ends_as_it_would_have(format_2, inline, case):
    job = Job.load(format_2 / case / "job.toml")
    stopped = Run(job.output).step
    run = train(job)
    assert (run.resumed_from, run.step, run.record.exact) == (stopped, 20, True)
    assert gap(run, format_2 / case / "unbroken.safetensors") < 0.02


def test_a_run_whose_folders_replaced_its_prompt_says_so(format_2, inline):
    job = Job.load(format_2 / "dated/job.toml")
    changed = [(finding.code, finding.file) for finding in refusal(train, job)]
    assert changed == [("caption_changed", "12_june/b.png"), ("caption_changed", "1_beach/a.png")]
    assert train(job, output="on", init_lora=Run(job.output).weights, kohya_folders=False, steps=1).finished


@pytest.mark.parametrize("project", ["style", "captioned", "fast"])
def test_a_project_keeps_what_its_kind_and_recipe_gave_it(format_2, project):
    stored = Job.load(format_2 / project / "job.toml")
    assert JobForm(format_2 / project).job.model_dump() == stored.model_dump()
    assert (stored.flip, stored.recipe) == (True, "fast" if project == "fast" else "classic")


def test_a_finished_run_is_left_as_it_is_and_can_be_used_and_extended(released, inline):
    job, run = (
        Job.load(released / "project/job.toml").replace(output=released / "project/whole"),
        Run(released / "project/whole"),
    )
    before = run.weights.read_bytes()
    assert train(job, log := Log()).weights.read_bytes() == before
    assert log.stages == set()
    assert run.sample(job.prompt, 1, on_event=Log())[0] != run.sample(job.prompt, 1, base=True, on_event=Log())[0]
    assert train(job, steps=22).resumed_from == 20


@pytest.mark.parametrize("case", ["mirrored-dora", "prodigy", "full", "flux"])
def test_a_stopped_run_ends_as_it_would_have(released, inline, case):
    stopped = Run(released / case / "run").step
    run = nbtrain.train(released / case / "job.toml", Log())
    assert (run.resumed_from, run.step, run.record.exact) == (stopped, 20, True)
    assert gap(run, released / case / "unbroken.safetensors") < 0.02


def test_a_released_run_resumes_with_the_defaults_that_it_began_with(released, inline, change_the_defaults):
    change_the_defaults()
    run = nbtrain.train(released / "project/job.toml", log := Log())
    assert all(line in log.text for line in ("batch_size = 1", "guidance = 3.0", "resolution = 64"))
    assert gap(run, released / "project/unbroken.safetensors") < 0.02


def test_a_new_run_does_too_and_a_setting_that_is_taken_out_is_a_change(job, inline, change_the_defaults):
    job = job.replace(flip=True, learning_rate=1e-3)
    unbroken = train(job, output="unbroken")
    train(job, steps=2)
    change_the_defaults()
    assert train(job, steps=3).job.batch_size == 1

    def without(name):
        return Job(**{key: value for key, value in job.given().items() if key != name})

    [finding] = refusal(train, without("flip"))
    assert (finding.code, finding.setting) == ("setting_changed", "flip")
    assert identical(train(job), unbroken)
    train(without("learning_rate"), log := Log(), steps=5)
    assert "learning_rate: 0.001 -> 0.003" in log.text


def test_the_defaults_of_a_released_runs_job_follow_a_change(released):
    job = Run(released / "project/whole").job
    assert (job.replace(rank=32).alpha, job.replace(method="full").checkpoint_every) == (32, 0)
    recorded = without_reading(json.loads((released / "project/whole/run.json").read_text())["job"])
    today = job.model_dump(mode="json")
    assert {name for name, value in recorded.items() if today[name] != value} == {"images", "output"}  # it has moved


def test_a_setting_that_is_taken_out_of_a_released_job_is_a_change(released, inline):
    given = Job.load(released / "project/job.toml").given()
    assert set(Run(released / "project/run").record.given) == given.keys()
    del given["learning_rate"]
    train(Job(**given), log := Log(at_step=4))
    assert "learning_rate: 0.001 -> 0.003" in log.text
    # Its rank of 1 was given, and its guidance came from the family.
    assert {"rank", "guidance"} & set(Run(released / "flux/run").record.given) == {"rank"}


def test_a_released_mirror_that_is_behind_its_working_copy_loses_nothing(released, inline):
    """The working copy is as the release left it when Drive dropped: with the checkpoint that the mirror lacks."""
    output = released / "mirrored-dora/run"
    record = json.loads((output / "run.json").read_text())
    work = shutil.copytree(output, Path("cache/runs", digest(record["id"], output)), ignore=lambda *_: ["kept-photos"])
    write_files(work, {"samples/mine.txt": "mine"})
    shutil.rmtree(output / "checkpoints")
    (output / "run-3.safetensors").write_bytes(b"")
    assert Run(output).steps == [3]
    run = nbtrain.train(released / "mirrored-dora/job.toml", Log())
    assert (run.resumed_from, run.steps, run.record.format, work.exists()) == (3, [3, 20], 3, False)
    assert (output / "samples/mine.txt").read_text() == "mine"
    assert gap(run, released / "mirrored-dora/unbroken.safetensors") < 0.02
    assert sorted(file.name for file in output.glob("run-3*")) == ["run-3.diffusers.safetensors", "run-3.safetensors"]


@pytest.mark.parametrize("damage", ["cut", "another run's"])
def test_a_released_export_that_is_not_its_checkpoints_is_made_again(released, inline, damage):
    file = released / "project/whole/whole-20.safetensors"
    content = {name: value.clone() for name, value in tensors(file).items()}
    other = (released / "project/unbroken.safetensors").read_bytes()
    file.write_bytes(other[:-1] if damage == "cut" else other[:-9000] + bytes(reversed(other[-9000:])))
    assert Run(file.parent).weights == file
    assert all(value.equal(content[name]) for name, value in tensors(file).items())


def test_a_merged_model_of_format_1_outlives_its_checkpoints(format_1):
    merged = shutil.copytree(format_1 / "models/sd15", format_1 / "prodigy/run/model-3")
    shutil.rmtree(format_1 / "prodigy/run/checkpoints")
    assert Run(merged.parent).export(layout="folder") == merged

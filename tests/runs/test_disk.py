"""A run keeps a bounded number of checkpoints, and `clean` frees only what can be made again."""

import json
import os
import shutil
from pathlib import Path

import pytest
from nbtrain_widgets import StoragePanel
from support.helpers import Log, command, identical, noise_png, refused, train, write_files

import nbtrain
from nbtrain.scoring.rows import Row
from nbtrain.scoring.scores import Scores

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def job(job):
    return job.replace(checkpoint_every=1)


def recommend(run, best):
    rows = [Row(step, 0, 1, 1, 0, 0, float(step == best), 0.01) for step in (0, *run.steps)]
    Scores(rows, "a test").save(run._history(), print)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("mirror", [False, True])
def test_it_keeps_the_best_the_last_two_and_an_even_spread(job, mirror):
    job = job.replace(keep_checkpoints=3, mirror=mirror)
    run = train(job, steps=3)
    assert run.steps == [1, 2, 3]
    recommend(run, 1)
    assert train(job, steps=14)._history().checkpoint_steps() == [1, 4, 8, 12, 13, 14]


def test_a_run_from_before_the_limit_keeps_every_checkpoint(job):
    run = train(job, steps=11, keep_checkpoints="all")
    stored = json.loads((run.path / "run.json").read_text())
    del stored["job"]["keep_checkpoints"]
    stored["given"].remove("keep_checkpoints")
    stored["revision"] += 1
    (run.path / "run.json").write_text(json.dumps(stored))
    assert train(job, steps=13).steps == list(range(1, 14))


def test_the_plan_for_a_long_job_is_bounded_unless_all_are_kept(job):
    job = job.replace(model="flux2-klein", steps=200_000, checkpoint_every=100)
    assert nbtrain.plan(job, "T4").disk_gib < 30
    assert nbtrain.plan(job.replace(keep_checkpoints="all"), "T4").disk_gib > 100


def test_clean_frees_what_can_be_made_again_and_nothing_else(job, capsys):
    job = job.replace(class_prompt="a ball", preview_every=2)
    run = train(job, steps=5)
    exports = {step: run.export(step, on_event=Log()) for step in run.steps}
    recommend(run, 2)
    exports[3].write_bytes(exports[3].read_bytes() + b"mine")
    shutil.rmtree(run.path / "checkpoints/step-4")
    cache = Path(os.environ["NBTRAIN_CACHE"])
    replaced = min(cache.glob("class-images/*/*.png"))
    replaced.write_bytes(noise_png())
    mine = write_files(cache, {"text/notes.txt": "mine", "downloads/model.safetensors": "a model"})
    write_files(run.path, {"notes.txt": "mine"})
    before = contents(run.path) | contents(mine)

    _, shown, _ = command(capsys, "clean", run.path, "--dry-run")
    assert (shown["freed_bytes"], before.items() <= (contents(run.path) | contents(cache)).items()) == (0, True)
    _, result, _ = command(capsys, "clean", run.path)
    gone = {file for file in before if not file.exists() and file.parent.name != "manifest"}
    assert result["freed_bytes"] == shown["spare_bytes"] == sum(len(before[file]) for file in gone)
    assert {file for file in gone if not file.is_relative_to(cache)} == {exports[1]}
    assert {file.relative_to(cache).parts[0] for file in gone - {exports[1]}} == {"text", "latents", "class-images"}
    assert all(file.exists() for file in (replaced, cache / "text/notes.txt", cache / "downloads/model.safetensors"))
    assert run.export(1, on_event=Log()).read_bytes() == before[exports[1]]


def test_a_run_goes_on_exactly_after_cleaning_from_the_panel(job):
    job = job.replace(class_prompt="a ball")
    whole = train(job, output="whole")
    panel = StoragePanel(train(job, Log(at_step=1)))
    panel.show.click()
    assert "encoded photos" in panel.result.value
    panel.free.click()
    assert nbtrain.clean(dry_run=True).spare_bytes == 0
    assert identical(train(job), whole)


def test_nothing_is_freed_under_a_job_that_is_training(job):
    results = []

    def clean():
        results.append(nbtrain.clean())
        with refused("run_is_busy"):
            nbtrain.clean(job.output)

    assert train(job, Log(at_step=2, action=clean)).finished
    assert (results[0].freed_bytes, nbtrain.clean().freed_bytes > 0) == (0, True)


def test_exports_stay_when_their_base_model_is_gone(job):
    run = train(job, model=shutil.copytree(nbtrain.practice_model(), Path("base").absolute()))
    export = run.export(1, on_event=Log())
    shutil.rmtree("base")
    nbtrain.clean(run.path)
    assert export.exists()

"""A run is complete in itself: what is done with it later rests on what it stored."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from support.helpers import Log, codes, noise_png, pixel_gap, refusal, tensors, train, write_files

import nbtrain
from nbtrain import Run
from nbtrain.kernel.judges.references import references
from nbtrain.kernel.judges.subject import prompts_to_compare
from nbtrain.models.header import read_header

pytestmark = pytest.mark.usefixtures("inline")


def test_a_run_stores_its_data_set(job):
    write_files(job.images, {"beach.txt": "sks ball, {wet|dry}"})
    run = train(job, steps=1, repeats=2, excluded=["room.png"])
    with zipfile.ZipFile(run.path / "manifest" / run.record.data_set) as archive:
        listed = {photo["file"]: photo for photo in json.loads(archive.read("data-set.json"))["photos"]}
    assert (len(listed), "room.png" in listed) == (5, False)
    assert (listed["beach.png"]["captions"], listed["beach.png"]["repeats"]) == (["sks ball, wet", "sks ball, dry"], 2)


def test_scores_are_measured_against_the_photos_that_were_trained_on(job):
    report = nbtrain.check(job)
    crops = [report.crop(photo) for photo in report.photos]
    run = train(job, steps=1)
    shutil.rmtree(job.images)
    write_files(job.images, {"beach.png": noise_png(), "new.png": noise_png(1)})
    stored = references(run.path, run.record).subject
    assert [pixel_gap(*pair) for pair in zip(stored, crops, strict=True)] == [0] * 6


def test_pairs_are_scored_and_compared_without_their_folder(job):
    run = train(job.without("rank"), degrade=2, steps=1, optimizer="adamw")
    before = run.score(1, Log()).to_json()
    shutil.rmtree(job.images)
    assert Run(run.path).score(1, Log()).to_json() == before
    assert Run(run.path).compare(on_event=Log()).width > 64


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_runs_job_follows_the_run(job, carry):
    train(job, steps=2)
    carry(job.output, "elsewhere")
    carried = Run("elsewhere").job
    assert Path(carried.output) == Path("elsewhere").absolute()
    assert train(carried, steps=3).resumed_from == 2
    assert not Path(job.output).exists() or Run(job.output).step == 2


def test_a_copied_run_takes_the_photos_beside_it_only_if_they_are_its_own(job):
    shutil.copytree(job.images, "old/photos")
    train(job, images="old/photos", output="old/run", steps=1)
    shutil.copytree("old", "copy")
    assert Path(Run("copy/run").job.images) == Path("copy/photos").absolute()
    shutil.copytree("old/run", "other/run")
    write_files("other/photos", {"beach.png": noise_png()})
    assert Path(Run("other/run").job.images) == Path("old/photos").absolute()


def test_a_base_that_was_swapped_is_refused_by_all_that_needs_it(job):
    from safetensors.torch import save_file

    base = shutil.copytree(nbtrain.practice_model(), "base")
    job = job.replace(model="./base")
    train(job, steps=1)
    [file] = Path(base, "unet").glob("*.safetensors")
    save_file({name: value * 2 for name, value in tensors(file).items()}, file, {"format": "pt"})
    run = Run(job.output)
    [finding] = refusal(train, job, steps=2)
    assert (finding.code, finding.setting) == ("setting_changed", "model")
    for attempt in (
        lambda: run.score(on_event=Log()),
        lambda: run.compare(on_event=Log()),
        lambda: run.export(layout="folder", on_event=Log()),
        lambda: run.sample("a ball", on_event=Log()),
    ):
        assert codes(refusal(attempt)) == ["other_base"]


def test_a_step_is_exported_and_pushed_with_the_settings_that_trained_it(job, hub):
    train(job, steps=2, checkpoint_every=1, learning_rate=0.002)
    run = train(job, steps=4, checkpoint_every=1, learning_rate=0.0005)
    for step, rate in ((1, 0.002), (2, 0.002), (4, 0.0005)):
        assert float(read_header(run.export(step, on_event=Log())).metadata["ss_learning_rate"]) == rate
        run.push(f"me/step-{step}", step=step, on_event=Log())
        assert f"learning_rate = {rate}" in hub.repos[f"me/step-{step}"].files["job.toml"].decode()
    compared = nbtrain.compare([(run, 2), (run, 4)], count=1, score=False, on_event=Log())
    assert [rate in repr(compared) for rate in ("0.002", "0.0005")] == [True, True]


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({"prompt": None, "trigger": "zwx", "class_prompt": "a photo of ball"}, "zwx, a photo of ball"),
        ({"prompt": "a ball", "trigger": "zwx"}, "zwx, a ball"),
        ({"prompt": "zwx ball ||| {red|blue};;;round"}, "zwx ball, red, round"),
    ],
)
def test_the_prompt_that_is_shown_has_the_trigger_and_no_marks(job, hub, settings, prompt):
    run = train(job, steps=1, preview_every=1, num_class_images=1, **settings)
    assert {preview.info["prompt"] for preview in run.previews} == {prompt}
    assert prompts_to_compare(run.job, None)[0] == prompt
    run.push("me/ball", on_event=Log())
    card = hub.repos["me/ball"].files["README.md"].decode()
    assert f"prompt={prompt!r}" in card
    assert f"- text: {prompt}" in card

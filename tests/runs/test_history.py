"""A run has one history, whatever its copies say, and it can always go on."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import histories
from support.drive import contents
from support.helpers import (
    Log,
    command,
    identical,
    noise_png,
    press_stop,
    refusal,
    refused,
    train,
    undelivered,
    write_files,
)

import nbtrain
from nbtrain import Run, TrainingError, events
from nbtrain.kernel.preflight import Preflight
from nbtrain.mirroring import mirror

RUN = Path("project/run")


@pytest.fixture
def job(small):
    return small.replace(mirror=True, learning_rate=1e-2)


@pytest.fixture
def outage(monkeypatch):
    @contextmanager
    def failing():
        with monkeypatch.context() as patch:
            patch.setattr(mirror.Mirror, "_sync", lambda *_, **__: os.stat("/no/such/mount"))
            yield

    return failing


def test_random_sequences_of_trouble_keep_every_rule(models):
    histories.tally.clear()
    histories.run_sequences(models["sd15"], count=6, seed=0)
    assert histories.tally["sequences"] >= 6
    assert histories.tally["weights checked"] > 6


def test_a_stale_machine_follows_the_newer_copy_and_keeps_its_own_as_a_branch(job, machine, outage):
    machine("A")
    train(job, steps=2)
    with outage():
        stale = undelivered(job, steps=6, preview_every=4).weights.read_bytes()
    machine("B")
    newer = train(job, learning_rate=2e-2).weights.read_bytes()
    log_of_b = (RUN / "log.jsonl").read_text()
    machine("A")
    run = train(job, log := Log(), learning_rate=2e-2)
    assert (run.steps, run.weights.read_bytes(), run.previews.paths) == ([2, 4], newer, [])
    [branch] = [Run(path) for path in RUN.glob("set-aside/*")]
    assert (branch.steps, branch.weights.read_bytes(), len(branch.previews)) == ([4, 6], stale, 2)
    assert all(value in log.text for value in ("4 to 6", str(branch.path)))
    assert (RUN / "log.jsonl").read_text().startswith(log_of_b)
    assert train(job, output=branch.path, steps=7).resumed_from == 6


def test_a_mirror_leaves_alone_a_run_that_another_machine_has_taken_over(job, monkeypatch):
    monkeypatch.setattr(mirror.Mirror, "request_sync", lambda self: None)  # so that only the final copy is made
    taken_over = {}

    def take_over():
        record = json.loads((RUN / "run.json").read_text())
        record["lineage"][-1] |= {"id": "another", "began": record["lineage"][-1]["began"] + 1}
        (RUN / "run.json").write_text(json.dumps(record))
        taken_over.update(record)

    assert undelivered(job, Log(at_step=1, action=take_over)).finished
    assert json.loads((RUN / "run.json").read_text()) == taken_over
    assert not list(RUN.glob("*.safetensors"))


def test_copies_that_made_the_same_weights_have_not_diverged(job, machine, outage):
    machine("A")
    train(job, steps=2)
    with outage():
        undelivered(job)
    machine("B")
    train(job)
    machine("A")
    assert train(job, log := Log()).steps == [2, 4]
    assert ("set-aside" in log.text, (RUN / "set-aside").exists(), list(Path("cache-A/runs").iterdir())) == (
        False,
        False,
        [],
    )


def test_a_start_that_saved_nothing_displaces_no_work(job, machine, outage):
    machine("A")
    with outage():
        undelivered(job)
    machine("B")
    with pytest.raises(KeyboardInterrupt):
        train(job, lambda event: isinstance(event, events.Planned) and press_stop(), seed=1)
    machine("A")
    [finding] = refusal(train, job, seed=1)
    assert (finding.code, finding.setting) == ("setting_changed", "seed")
    assert train(job).resumed_from == 4


def test_old_files_that_arrive_late_displace_nothing(job, machine):
    train(job, steps=2, seed=1)
    late = contents(RUN)
    shutil.rmtree(RUN)
    machine("B")
    newer = train(job, checkpoint_every=3).weights.read_bytes()
    write_files(RUN, late)
    assert (Run(RUN).steps, Run(RUN).job.seed, Run(RUN).weights.read_bytes()) == ([3, 4], 0, newer)
    assert train(job, log := Log(), steps=5).resumed_from == 4
    assert any("set-aside" in line and "step 2" in line for line in log.text.splitlines())


def test_files_that_arrive_during_the_checks_are_taken_into_account(job, monkeypatch):
    train(job, steps=2)
    shutil.move(RUN, "on-its-way")
    launch = Preflight.launch

    def slow_launch(self):
        if not RUN.exists():
            shutil.move("on-its-way", RUN)
        return launch(self)

    monkeypatch.setattr(Preflight, "launch", slow_launch)
    assert train(job).resumed_from == 2


@pytest.mark.parametrize("text", [None, "", '{\n "format": 2,\n "id', "mine"])
def test_a_damaged_record_blocks_nothing(job, machine, text):
    train(job, steps=2)
    (RUN / "run.json").unlink() if text is None else (RUN / "run.json").write_text(text)
    machine("B")
    findings = refusal(train, job, seed=1, captions={"a.png": "sks"})
    assert [(one.code, one.setting) for one in findings] == [("setting_changed", "seed"), ("photo_changed", "images")]
    assert (Run(RUN).steps, train(job).resumed_from) == ([2], 2)
    assert (b"mine" in contents(RUN).values()) == (text == "mine")


def test_a_renamed_project_finds_its_working_copy_and_a_copied_one_leaves_it(job):
    job = job.replace(method="full", steps=2)
    train(job)
    shutil.copytree("project", "copy")
    Path("project").rename("renamed")
    renamed = train(job, images="renamed/photos", output="renamed/run", steps=3)
    copied = train(job, images="copy/photos", output="copy/run", steps=3)
    assert (renamed.record.exact, copied.record.exact) == (True, False)
    train(job, images="copy/photos", output="copy/run", steps=4)
    shutil.rmtree("copy")
    assert Run("renamed/run").step == 3


def test_an_emptied_folder_starts_afresh_and_names_what_is_left(job):
    train(job, method="full", steps=2)
    shutil.rmtree(RUN)
    nbtrain.cache_priors(job.replace(class_prompt="a ball", num_class_images=1), Log())
    assert train(job, log := Log(), method="full", seed=1).resumed_from == 0
    assert "orphaned_steps" in log.codes


@pytest.mark.parametrize(
    ("images", "class_images", "output"),
    [
        ("up", "up/others", "drive"),
        ("up/me", "up", "drive"),
        ("up", "other", "up/run"),
        ("up/5_sks/a.png", "up", "drive"),
    ],
)
def test_a_fresh_machine_continues_however_the_folders_are_nested(job, machine, images, class_images, output):
    for place, seed in ((images, 1), (class_images, 2)):
        write_files(".", {place if place.endswith("png") else f"{place}/{seed}.png": noise_png(seed)})
    job = job.replace(
        images=images, class_images=class_images, output=output, class_prompt="a ball", num_class_images=2
    )
    unbroken = train(job, output="unbroken", mirror=False)
    train(job, steps=2)
    for file in [*Path().glob("up/**/*.png"), *Path().glob("other/*.png")]:
        if not file.is_relative_to(output):
            file.unlink()
    machine("B")
    assert identical(train(job), unbroken)


def test_a_fresh_machine_has_every_caption_and_an_empty_class_folder(job, machine):
    write_files(".", {"project/photos/a.txt": "sks ball, red", "more/c.png": noise_png(5), "more/a.txt": "left over"})
    Path("empty").mkdir()
    prior = {"class_prompt": "a ball", "class_images": "empty", "num_class_images": 1}
    job = job.replace(concepts=[{"images": "more", "prompt": "zwx ball"}], **prior)
    train(job, steps=1)
    train(job, steps=2)
    for gone in ("project/photos", "empty"):
        shutil.rmtree(gone)
    Path("more/c.png").unlink()
    machine("B")
    assert train(job).resumed_from == 2


def test_starting_over_takes_todays_defaults(small):
    train(small, steps=1)
    full = small.replace(method="full", steps=1)
    assert nbtrain.train(full, Log(), from_step=0).job.learning_rate == full.learning_rate != small.learning_rate


def test_kept_photos_are_never_replaced_and_are_checked(job, machine):
    train(job, steps=2)
    originals = contents(Path(job.images))
    shutil.rmtree(job.images)
    [copy] = RUN.glob("kept-photos/*/photos/a.png")
    os.truncate(copy, 50)
    with refused("damaged_kept_photos", "a.png"):
        train(job)
    write_files(job.images, originals)
    train(job)
    shutil.rmtree(job.images)
    write_files(job.images, {"new.png": noise_png(9)})
    with refused("photo_changed", "kept-photos"):
        train(job, steps=6)
    nbtrain.train(job, Log(), from_step=0)
    assert set(contents(RUN / "kept-photos").values()) == {*originals.values(), noise_png(9)}


def test_a_run_goes_on_from_any_kept_step_and_only_once(job, capsys):
    first = train(job, steps=6)
    content = first.weights.read_bytes()
    first.sample("a ball", 1, on_event=Log())
    with refused("no_such_checkpoint", "[0, 2, 4, 6]"):
        nbtrain.train(job, from_step=3)
    job = job.replace(steps=6, learning_rate=1e-3)
    assert nbtrain.train(job, Log(at_step=3), from_step=2).steps == [2, 4]
    job.save("job.toml")
    assert command(capsys, "train", "job.toml", "--from-step", 2)[1]["resumed_from"] == 4
    train(job, output="straight", steps=2, learning_rate=1e-2)
    assert identical(first, train(job, output="straight"))
    assert [(segment.start, segment.changes) for segment in Run(RUN).record.segments] == [
        (0, []),
        (2, ["learning_rate: 0.01 -> 0.001"]),
        (4, []),
    ]
    assert Run(next(RUN.glob("set-aside/*"))).weights.read_bytes() == content
    assert Run(RUN).push("me/x", dry_run=True).gallery == {}
    assert nbtrain.train(job.replace(steps=2, learning_rate=1e-2), Log(), from_step=2).finished


def test_after_nan_a_lower_rate_goes_on_from_the_last_sound_step(job):
    job = job.replace(
        model="practice", resolution=32, method="full", optimizer="adamw", learning_rate=1e-5, mirror=False
    )
    train(job, steps=2)
    with refused("diverged", "learning_rate", "from step 2", kind=TrainingError):
        train(job, steps=40, learning_rate=1.0, checkpoint_minutes=1e-9)
    run = train(job, log := Log(), steps=3)
    assert "step 2" in log.text_of("rolled_back")
    assert identical(run, train(job, steps=3, output="unbroken"))

"""Runs on Drive and other slow mounts. A plain folder stands in for the mount."""

import errno
import os
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from support.helpers import Log, command, distance, identical, refused, tensors, train, undelivered, wait_for

import nbtrain
from nbtrain import events
from nbtrain.core import hosts
from nbtrain.mirroring import mirror, transfer

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def job(job, monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.02)
    return job.replace(output="drive/run", mirror=True, steps=6, checkpoint_every=2, class_prompt="a ball")


@pytest.fixture
def colab(tmp_path, monkeypatch):
    """Colab's drive module. It mounts unless `declines` is set."""
    mount = tmp_path / "content" / "drive"
    drive = types.SimpleNamespace(mounted=False, declines=False)

    def connect(path):
        if drive.declines:
            raise ValueError("mount failed")
        (mount / "MyDrive").mkdir(parents=True, exist_ok=True)
        drive.mounted = True

    drive.mount, drive.flush_and_unmount = connect, lambda: setattr(drive, "mounted", False)
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(drive=drive))
    monkeypatch.setitem(sys.modules, "google", sys.modules.get("google", types.ModuleType("google")))
    monkeypatch.setattr(hosts, "DRIVE_MOUNT", mount)
    monkeypatch.setattr(os.path, "ismount", lambda path: drive.mounted and path == mount)
    return drive


def test_a_fresh_machine_continues_from_the_mirror_alone(job):
    unbroken = train(job, output="unbroken", mirror=False)

    def disconnect():
        wait_for(Path("drive/run/checkpoints/step-2").exists)
        wait_for(lambda: len(list(Path("drive/run/class-images").glob("*/*.png"))) == 3)
        shutil.copytree("drive", "as-it-was", ignore=shutil.ignore_patterns("*.partial"))

    train(job, Log(3, disconnect))
    for lost in ("cache", "photos", "drive"):
        shutil.rmtree(lost)
    Path("as-it-was").rename("drive")
    resumed = train(job)
    assert (resumed.resumed_from, resumed.class_images) == (2, {"generated": 0, "reused": 3})
    assert resumed.weights.parent == Path("drive/run").absolute()
    assert identical(resumed, unbroken)
    assert resumed.steps == [2, 4, 6]


def test_a_dropped_mount_is_shown_and_leaves_no_lookalike(job):
    log = Log()

    def listen(event):
        log(event)
        if isinstance(event, events.Step) and event.step == 1:
            Path("drive").rename("unmounted")
        if isinstance(event, events.Step) and event.step == 5:
            assert not Path("drive").exists()
            Path("unmounted").rename("drive")

    run = train(job, listen)
    assert "mirror_failing" in log.codes
    assert "mirror_restored" in log.codes
    assert run.path == Path("drive/run").absolute()
    assert identical(run, train(job, output="unbroken", mirror=False))


def test_a_mount_that_answers_with_errors_does_not_end_training(job, monkeypatch):
    def disconnected(call):
        def guarded(path=".", *arguments, **options):
            if "/drive" in str(path):
                raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")
            return call(path, *arguments, **options)

        return guarded

    def drop():
        for name in ("stat", "listdir", "scandir", "mkdir", "unlink"):
            monkeypatch.setattr(os, name, disconnected(getattr(os, name)))

    log = Log(1, drop)
    run = undelivered(job, log)
    assert (run.finished, run.weights.is_file()) == (True, True)
    assert "not connected" in log.text


def test_a_mirror_that_stays_full_leaves_the_run_on_the_local_disk_until_it_is_back(job, monkeypatch, capsys):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    job.save("job.toml")
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "_write", full)
        local = undelivered(job)
        code, _, said = command(capsys, "train", "job.toml")
    assert local.finished
    assert local.weights.is_relative_to(Path("cache").absolute())
    assert (code, str(local.weights) in said) == (1, True)
    again = train(job)
    assert (again.resumed_from, again.weights.parent) == (6, Path("drive/run").absolute())


def test_a_full_model_is_mirrored_in_half_precision_and_resumes_inexactly(job):
    job, log = job.replace(method="full", optimizer="adamw", class_prompt=None), Log()
    unbroken = train(job, output="unbroken", mirror=False)
    train(job, Log(at_step=4))
    [copy] = Path("drive/run/checkpoints").iterdir()
    assert sorted(file.name for file in copy.iterdir()) == ["state.json", "weights-000.safetensors"]
    assert {value.dtype for value in tensors(copy / "weights-000.safetensors").values()} == {torch.float16}
    shutil.rmtree("cache")
    resumed = train(job, log)
    assert "inexact" in log.text
    assert (resumed.resumed_from, resumed.to_json()["exact"]) == (5, False)
    assert distance(unbroken, resumed) < 0.5


def test_pruned_checkpoints_go_to_the_trash_empty(job, monkeypatch):
    unlink, trashed = Path.unlink, []

    def to_trash(path, *arguments):
        if path.exists() and "checkpoints" in path.parts:
            trashed.append(path.stat().st_size)
        unlink(path, *arguments)

    monkeypatch.setattr(Path, "unlink", to_trash)
    train(job, checkpoint_every=0, checkpoint_minutes=1e-9)
    assert set(trashed) == {0}
    assert len(list(Path("drive/run/checkpoints").iterdir())) <= 2


def test_a_project_on_drive_is_mirrored_without_being_asked(job, colab):
    folder, log = nbtrain.project("my ball"), Log()
    assert folder == hosts.DRIVE_MOUNT / "MyDrive/nbtrain/my ball"
    job = job.replace(output=folder / "run", mirror="auto")
    assert nbtrain.plan(job).mirrored_gib > 0
    assert train(job, log).path == folder / "run"
    assert log.of(events.Mirrored)[-1].step == 6
    assert "flush_drive" in log.text
    nbtrain.flush_drive()
    assert not colab.mounted


def test_without_drive_the_user_is_warned_and_nothing_poses_as_it(job, colab, capsys):
    colab.declines = True
    assert nbtrain.project("ball") == Path("ball").absolute()
    assert hosts.loss_warning(Path("run")) in capsys.readouterr().out
    with refused("drive_not_mounted"):
        train(job, output=hosts.DRIVE_MOUNT / "MyDrive/run")
    assert not Path("content").exists()

"""Machines that are not a plain Linux box with a whole card."""

import os
import platform
import shutil
import sys
from collections import namedtuple
from pathlib import Path

import pytest
from nbtrain_widgets import Dashboard
from support.helpers import Log, refused, train

import nbtrain
from nbtrain import Job, UserError, events
from nbtrain.core import hosts
from nbtrain.kernel import process, warm_worker
from nbtrain.planning import hardware

SPLIT = """GPU 0: NVIDIA L4 (UUID: GPU-0)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-1)
  MIG 3g.20gb     Device  0: (UUID: MIG-c78853aa-0001)
  MIG 1g.5gb      Device  1: (UUID: MIG-b4b2228d-0002)
  MIG 1c.2g.10gb  Device  2: (UUID: MIG-GPU-1/5/0)"""


@pytest.mark.parametrize(
    ("release", "expected"), [("6.8.0-generic", "expandable_segments:True"), ("5.15.1-microsoft-standard-WSL2", None)]
)
def test_expandable_segments_are_left_off_on_wsl(monkeypatch, release, expected):
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(hosts, "on_windows", lambda: False)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert process._environment("cuda", 1).get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_two_processes_on_windows_are_refused_first(job, monkeypatch, tmp_path):
    monkeypatch.setattr(hosts, "on_windows", lambda: True)
    with refused("one_process_on_windows"):
        train(job, log := Log(), processes=2, batch_size=2)
    assert (log, (tmp_path / "run").exists()) == ([], False)


@pytest.mark.parametrize(
    ("visible", "name", "size"),
    [
        ("MIG-b4b2228d-0002", "MIG 1g.5gb", 5),
        ("MIG-c788", "MIG 3g.20gb", 20),
        ("MIG-GPU-1/5/0,MIG-c788", "MIG 1c.2g.10gb", 10),
        ("1", "MIG 3g.20gb", 20),
        ("0", "L4", 22),
    ],
)
def test_a_mig_slice_is_a_card_of_its_own_size(fake_card, monkeypatch, visible, name, size):
    fake_card(("NVIDIA L4", 22528, 8.9), ("NVIDIA A100-SXM4-40GB", "[Insufficient Permissions]", 8.0), listing=SPLIT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    plan = nbtrain.plan(Job(model="sd15", images="a", output="b"))
    assert (plan.hardware.name.endswith(name), plan.hardware.count, plan.setup.precision) == (True, 1, "bf16")
    assert 0.9 * size < plan.hardware.free_gib <= size
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-none")
    assert hardware.nvidia_cards() == []


@pytest.fixture
def volumes(tmp_path, monkeypatch):
    """Free GiB by folder. Everything else is on a large disk."""
    sizes = {}

    def usage(path):
        free = next((size for name, size in sizes.items() if Path(path).is_relative_to(tmp_path / name)), 999)
        return namedtuple("Usage", "total used free")((free + 1) * 2**30, 2**30, free * 2**30)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(hardware, "available_ram_gib", lambda: 29.0)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    for name in ("working", "hub", "cache"):
        (tmp_path / name).mkdir()
    return sizes


@pytest.mark.parametrize("settings", [{"model": "krea2"}, {"model": "sd15", "method": "full"}])
def test_each_need_is_charged_to_its_own_file_system(fake_card, move_to, volumes, tmp_path, settings):
    fake_card(("Tesla T4", 14910, 7.5))
    move_to("kaggle")
    job = Job(images="a", prompt="sks dog", class_prompt="a dog", output="working/run", **settings)
    volumes["working"] = 18.6
    plan = nbtrain.plan(job)
    assert (plan.fits, plan.disk_gib > 18.6) == (True, True)
    for name, need, mirror in (
        ("hub", "the download", False),
        ("working", "the run", False),
        ("cache", "the run", True),
        ("working", "the run's copy", True),
    ):
        volumes.clear()
        volumes[name] = 0.2
        assert f"at {tmp_path / name}" in (advice := nbtrain.plan(job.replace(mirror=mirror)).advice)
        assert f"mostly for {need}, and 0.2 are free" in advice


@pytest.mark.parametrize("first", [nbtrain.cache_priors, nbtrain.train])
def test_kaggle_keeps_class_images_with_the_output(job, inline, move_to, first):
    move_to("kaggle")
    job = job.replace(class_prompt="a ball", steps=1)
    first(job, Log())
    shutil.rmtree("cache")
    assert train(job, steps=2).class_images == {"generated": 0, "reused": 3}


def test_kaggle_is_warned_about_before_the_first_step_and_the_warning_stays(job, inline, move_to, monkeypatch):
    move_to("kaggle")
    outside = hosts.loss_warning(Path("run"))
    monkeypatch.setattr(hosts, "KAGGLE_OUTPUT", Path.cwd())
    warning = hosts.loss_warning(Path("run"))
    assert len({None, warning, outside}) == 3
    train(job, log := Log())
    assert log.index(events.Notice(warning)) < log.index(log.of(events.Step)[0])

    board = Dashboard()
    for text in (warning, *["another remark"] * 20):
        board(events.Notice(text))
    assert warning[:40] in board._repr_html_()

    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert (hosts.loss_warning(Path("run")), hosts.loss_warning(Path("../run"))) == (None, outside)


def test_a_flush_that_fails_is_an_error(move_to, monkeypatch):
    move_to("colab")

    def fail():
        raise ValueError("flush_and_unmount failed")

    monkeypatch.setattr("google.colab.drive.flush_and_unmount", fail)
    monkeypatch.setattr(os.path, "ismount", lambda path: True)
    with pytest.raises(UserError):
        nbtrain.flush_drive(remount=True)


def test_no_worker_holds_a_file_while_drive_is_unmounted(job, inline, move_to, monkeypatch):
    train(job, steps=1).sample("a ball", 1, on_event=Log())
    nbtrain.flush_drive()
    assert warm_worker._current, "without Drive, the model stays loaded"

    move_to("colab")
    workers = []
    monkeypatch.setattr("google.colab.drive.flush_and_unmount", lambda: workers.append(warm_worker._current))
    monkeypatch.setattr(os.path, "ismount", lambda path: True)
    nbtrain.flush_drive()
    assert workers == [None]


def test_wandb_gets_the_numbers_and_no_path(job, monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train(job, trackers=["wandb"], steps=1)
    [folder] = Path("wandb").glob("offline-run-*")
    queued = b"".join(file.read_bytes() for file in [*folder.glob("*.wandb"), *folder.glob("files/*")])
    assert b"learning_rate" in queued
    assert [place for place in (str(tmp_path), sys.prefix, job.prompt) if place.encode() in queued] == []


def test_a_large_file_on_colab_is_left_to_drive(move_to, monkeypatch, tmp_path):
    account, drive = move_to("colab"), tmp_path / "drive"
    monkeypatch.setattr(hosts, "DRIVE_MOUNT", drive)
    files = {drive / "MyDrive/small": 5, drive / "MyDrive/large": 2**31, tmp_path / "local": 2**31}
    for file, size in files.items():
        file.touch()
        os.truncate(file, size)
    small, large, local = map(hosts.download_in_colab, files)
    assert (small, account.requests) == ("", ["download small 5"])
    assert ("My Drive > large" in large, "flush_drive" in large, "shutil.copy" in local) == (True, True, True)


def test_a_tracker_without_a_login_is_left_out_and_a_missing_one_is_refused_first(job, inline, monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    for name, value in {
        "NETRC": tmp_path / "none",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": os.environ["HF_ENDPOINT"],
    }.items():
        monkeypatch.setenv(name, str(value))
    assert train(job, log := Log(), trackers=["wandb", "tensorboard"], steps=1).finished
    assert all(value in log.text_of("tracker_not_started") for value in ("wandb", "WANDB_API_KEY"))
    assert list(Path("run/logs").rglob("events.*"))
    with pytest.raises(UserError, match="pip install comet_ml"):
        train(job, log := Log(), trackers=["comet_ml"], output="other")
    assert log == []

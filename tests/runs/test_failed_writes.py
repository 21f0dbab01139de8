"""A write that is killed or finds the disk full leaves nothing behind, and says what happened."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.drive import contents
from support.helpers import Log, noise_png, train, wait_for, write_files

import nbtrain
from nbtrain import UserError
from nbtrain.core import files
from nbtrain.projects import uploads
from nbtrain.projects.upload_batch import Batch

WRITE_AND_WAIT = """
import sys, time
from pathlib import Path
from nbtrain.core.files import scratch_beside
with scratch_beside(Path(sys.argv[1], "model-2")) as scratch:
    scratch.mkdir()
    (scratch / "half.safetensors").write_bytes(b"half")
    time.sleep(600)
"""
EXPORT_SLOWLY = """
import time
from nbtrain.worker import server
from nbtrain.worker.export import whole_model
whole_model._make_portable = lambda file: time.sleep(600)
"""
ON_A_FULL_DISK = """
import contextlib, io, os, shutil
from pathlib import Path
import nbtrain
from nbtrain import cli
from nbtrain.projects import uploads

run = nbtrain.Run(shutil.copytree("run", "small/run"))
job = nbtrain.Job.load("job.toml")
with contextlib.suppress(OSError), open("small/filler", "wb", buffering=0) as filler:
    while filler.write(bytes(4096)):
        pass

def listing():
    return sorted(file for file in Path("small").rglob("*") if file.is_file())

before = listing()
lora = nbtrain.Lora(run.weights, "practice")
for attempt in (
    lambda: run.export(layout="folder"),
    lambda: run.export(layout="single_file"),
    lambda: run.sample("a ball", 1),
    lambda: nbtrain.check(job).save("small/crops"),
    lambda: lora.resize(1),
    lambda: lora.convert("peft"),
    lambda: nbtrain.notebook("sd15_lora", output="small/lesson"),
    lambda: job.save("small/job.toml"),
    lambda: nbtrain.practice_job("small/practice"),
    lambda: uploads.store([("a.toml", Path("job.toml"))], Path("small/photos"), {}),
):
    try:
        attempt()
    except nbtrain.UserError as error:
        print(error)
with contextlib.redirect_stderr(io.StringIO()) as errors:
    assert cli.main(["check", "job.toml", "--save", "small/crops"]) == 2
print(errors.getvalue().strip())
assert listing() == before
assert run.push("me/ball", dry_run=True).warnings
run.push("me/ball", gallery=[])
"""


def hidden(folder):
    return sorted(Path(folder).glob(".*.partial"))


def test_a_killed_writers_files_go_at_the_next_export_and_a_live_ones_stay(job, inline):
    run = train(job, steps=1)
    writer = subprocess.Popen([sys.executable, "-c", WRITE_AND_WAIT, run.path])
    try:
        [live] = wait_for(lambda: hidden(run.path))
        write_files(run.path, {".model-1.0123abcd.partial/half": "of an earlier release", ".mine.partial": "mine"})
        run.export(layout="folder", on_event=Log())
        assert hidden(run.path) == [run.path / ".mine.partial", live]
    finally:
        writer.kill()
        writer.wait()
    train(job, steps=1)
    assert hidden(run.path) == [run.path / ".mine.partial"]


def test_another_machines_partial_goes_once_it_is_an_hour_old():
    [partial] = write_files("run", {".a.0123abcd-7.0123abcd.partial": "half"}).iterdir()
    files.sweep_abandoned(partial.parent)
    assert partial.exists()
    os.utime(partial, (time.time() - 4000,) * 2)
    files.sweep_abandoned(partial.parent)
    assert not partial.exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "kernel"])
def test_a_killed_export_leaves_nothing(job, victim):
    run = train(job, steps=1)
    export = (
        f"import nbtrain; from nbtrain.kernel import process; process._BOOT = {EXPORT_SLOWLY!r} + process._BOOT\n"
        "nbtrain.Run('run').export(layout='folder')"
    )
    kernel = subprocess.Popen([sys.executable, "-c", export])
    try:
        wait_for(lambda: list(run.path.glob(".*.partial/*/model_index.json")))
        [worker] = psutil.Process(kernel.pid).children()
        (worker if victim == "worker" else kernel).kill()
        kernel.wait(60)
        wait_for(lambda: not hidden(run.path), 20)
    finally:
        kernel.kill()
    assert not (run.path / "model-1").exists()


@pytest.mark.slow
def test_each_entry_explains_a_disk_that_is_really_full_and_a_push_still_works(job, inline, hub):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    train(job, steps=1)
    job.save("job.toml")
    Path("small").mkdir()
    mount = 'mount -t tmpfs -o size=8m none small && exec "$@"'
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", mount, "sh", sys.executable, "-c", ON_A_FULL_DISK],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    messages = [line for line in done.stdout.splitlines() if "disk is full" in line]
    assert len(messages) == 11, done.stdout
    assert not any(words in done.stdout for words in ("Errno", "os error", ".partial"))
    assert len(hub.repos["me/ball"].commits) == 1


@pytest.mark.parametrize(("step", "succeeding"), [("copyfile", 2), *(("move", count) for count in range(5))])
def test_an_upload_that_fails_midway_changes_nothing(monkeypatch, step, succeeding):
    photos = write_files("project/photos", {"a.png": noise_png(0), "a.txt": "the earlier caption"})
    new = {"a.txt": "corrected", "b.png": noise_png(1), "b.txt": "b", "more/c.png": noise_png(2)}
    arrived = write_files("arrived", new)
    batch = [(name, arrived / name) for name in new]
    before = contents(photos.parent)
    real = getattr(shutil, step)
    calls = []

    def failing_once(source, target):
        calls.append(target)
        if len(calls) == succeeding + 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(source, target)

    monkeypatch.setattr(shutil, step, failing_once)
    names = []
    with pytest.raises(UserError):
        uploads.store(batch, photos, names)
    assert (contents(photos.parent), names, os.listdir("project")) == (before, [], ["photos"])
    assert len(uploads.store(batch, photos, names).files) == 4


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_piece_that_does_not_fit_does_not_count_as_received():
    batch = Batch([("a.txt", 3)])
    Path(batch.scratch.name, "0").symlink_to("/dev/full")
    with pytest.raises(nbtrain.UserError):
        batch.add(0, b"abc")
    assert batch.received == 0
    with pytest.raises(UserError):
        batch.files()

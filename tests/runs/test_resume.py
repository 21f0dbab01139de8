import errno
import json
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
from support.helpers import (
    Log,
    command,
    distance,
    identical,
    noise_png,
    pixel_gap,
    refused,
    tensors,
    train,
    write_files,
)

import nbtrain
from nbtrain import Run, events
from nbtrain.runs import lock
from nbtrain.worker import tensorfiles
from nbtrain.worker.training import saver

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation": 2, "batch_size": 2, "class_prompt": "a ball", "flip": True, "caption_dropout": 0.3},
        {"ema": True, "train_text_encoder": True, "lr_schedule": "cosine", "warmup_steps": 2},
        {"method": "full", "optimizer": "adamw8bit", "ema": True, "offload_optimizer": True, "offload_ema": True},
        {"precision": "fp16"},
        {"optimizer": "prodigy", "dora": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_stopped_run_continues_bit_for_bit(job, models, settings):
    job = job.replace(model=models["sd15"], steps=7, **settings)
    stopped = train(job, Log(at_step=2))
    assert (stopped.step, stopped.finished) == (3, False)
    assert len(stopped.sample("a ball", 1, on_event=Log())) == 1
    resumed = train(job, checkpoint_every=2)
    assert (resumed.resumed_from, resumed.step, resumed.finished) == (3, 7, True)
    assert identical(resumed, train(job, output="unbroken"))


def test_a_finished_job_returns_at_once(job):
    first, log = train(job), Log()
    again = train(job, log, preview_every=1, micro_batch=1)
    assert (again.weights, again.resumed_from, log.stages) == (first.weights, 4, set())


def test_more_steps_extend_a_run_and_keep_its_earlier_result(job):
    earlier = train(job).weights
    content = earlier.read_bytes()
    assert identical(train(job, steps=6), train(job, steps=6, output="long"))
    assert earlier.read_bytes() == content


def test_an_extended_run_follows_the_longer_schedule_and_a_new_rate(job):
    train(job, lr_schedule="cosine", learning_rate=1e-3)
    log = Log()
    train(job, log, lr_schedule="cosine", steps=8, learning_rate=2e-3)
    assert log.of(events.Step)[0].learning_rate == pytest.approx(1e-3)
    assert "learning_rate: 0.001 -> 0.002" in log.text
    assert "steps: 4 -> 8" in log.text


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"rank": 2, "seed": 1, "steps": 8}, ["setting_changed", "rank: 4 -> 2", "seed: 0 -> 1"]),
        ({"learning_rate": 1e-5}, ["changes_have_no_effect"]),
        ({"steps": 2}, ["past_last_step", "step 4"]),
        ({"resolution": 32}, ["setting_changed", "resolution: 64 -> 32"]),
        ({"prediction_type": "epsilon"}, ["setting_changed", "model: "]),
        ({"files": {"new.png": noise_png()}}, ["photo_changed", "new.png: added"]),
        ({"files": {"beach.png": noise_png()}}, ["photo_changed", "beach.png", "changed"]),
        ({"files": {"beach.txt": "sks ball"}}, ["caption_changed", "beach.png"]),
    ],
)
def test_other_changes_are_listed_and_refused(job, change, expected):
    train(job)
    before = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    write_files(job.images, change.get("files", {}))
    with refused(*expected):
        train(job, **{name: value for name, value in change.items() if name != "files"})
    assert {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()} == before


def test_checkpoints_by_time_hold_no_base_weights_and_are_pruned(job):
    log = Log()
    run = train(job, log, steps=7, checkpoint_every=3, checkpoint_minutes=1e-9)
    assert [event.step for event in log.of(events.Saved)] == [1, 2, 3, 4, 5, 6, 7]
    assert run.steps == [3, 6, 7]
    assert all(".lora_" in name for file in run.path.glob("checkpoints/step-7/*.safetensors") for name in tensors(file))
    assert job.checkpoint_minutes <= 5


def test_a_checkpoint_is_written_in_small_shards(job, monkeypatch):
    monkeypatch.setattr(tensorfiles, "SHARD_BYTES", 50_000)
    train(job, Log(at_step=1))
    assert max(file.stat().st_size for file in Path("run/checkpoints/step-2").iterdir()) < 70_000
    assert identical(train(job), train(job, output="unbroken"))


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-4] + b"\1\2\3\4", lambda data: b""])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, damage):
    job, log = job.replace(steps=6, checkpoint_every=1), Log()
    train(job, Log(at_step=3))
    file = Path("run/checkpoints/step-4/optimizer-000.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    strays = {"step-9.txt": "mine", "step-5 copy/a": "mine", "step-99": "mine"}
    write_files("run/checkpoints", strays | {".step-5.0123abcd.partial/weights-000.safetensors": "half"})
    resumed = train(job, log)
    assert resumed.resumed_from == 3
    assert "step-4" in log.text_of("damaged_checkpoint")
    assert identical(resumed, train(job, output="unbroken"))
    assert all(Path("run/checkpoints", name).read_text() == "mine" for name in strays)
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.parametrize(("first", "second"), [("adamw", "adamw8bit"), ("adamw8bit", "adamw")])
def test_optimizer_state_is_converted_for_another_plan(job, first, second):
    job = job.replace(rank=64, steps=8, learning_rate=1e-4, optimizer=first)
    train(job, Log(at_step=3))
    assert 0 < distance(train(job, output="unbroken"), train(job, optimizer=second, micro_batch=1)) < 0.05


def test_a_full_disk_does_not_end_training(job, monkeypatch):
    write, failures, log = tensorfiles.save_file, iter(range(5)), Log()

    def full_for_a_while(tensors, file, metadata):
        if "checkpoints" in str(file) and next(failures, None) is not None:
            file.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(tensors, file, metadata)

    monkeypatch.setattr(tensorfiles, "save_file", full_for_a_while)
    monkeypatch.setattr(saver, "RETRY_SECONDS", 0)
    run = train(job, log, checkpoint_every=1)
    assert log.codes.count("save_failed") + log.codes.count("waiting_to_save") == 4
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-4"]
    assert identical(run, train(job, output="unbroken"))


def test_a_run_moves_to_another_machine(job, models, tmp_path, monkeypatch):
    job = job.replace(model=shutil.copytree(models["sd15"], tmp_path / "model"))
    unbroken, before = train(job, output="unbroken"), train(job, steps=2).sample("a ball", 1, on_event=Log())
    Path("far").mkdir()
    for name in ("run", "photos", "model"):
        Path(name).rename(f"far/my {name}")
    shutil.rmtree("cache")
    with refused("base_is_gone", "Run(run, model="):
        Run("far/my run").sample("a ball")
    assert pixel_gap(Run("far/my run", model="far/my model").sample("a ball", 1, on_event=Log())[0], before[0]) == 0
    assert identical(train(job, model="far/my model", images="far/my photos", output="far/my run"), unbroken)


def test_a_newer_format_and_foreign_folders_are_left_alone(job):
    record = train(job).path / "run.json"
    assert json.loads(record.read_text())["format"] == 3
    record.write_text(json.dumps({"format": 4}))
    for attempt in (lambda: Run("run"), lambda: train(job)):
        with refused("newer_format"):
            attempt()
    with refused("not_a_run"):
        train(job, output=write_files("other", {"checkpoints/step-1/model.bin": "mine"}))


def test_two_jobs_cannot_write_to_one_folder(job, capsys):
    job.save("job.toml")
    results = []
    train(job, Log(1, lambda: results.append(command(capsys, "train", "job.toml"))))
    assert results[0][0] == 2
    assert "Another job is writing" in results[0][2]


def test_a_lock_blocks_only_while_its_machine_lives(job, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.5)
    dead = threading.Event()

    def beat():
        while not dead.wait(0.05):
            write_files(".", {"beat": json.dumps({"machine": "elsewhere", "time": time.time()})})
            Path("beat").replace("run/.owner")

    write_files("run", {".owner": json.dumps({"machine": "elsewhere", "time": time.time()})})
    other = threading.Thread(target=beat)
    other.start()
    try:
        with refused("run_is_busy"):
            train(job)
    finally:
        dead.set()
        other.join()
    assert nbtrain.train(job, Log()).finished


@pytest.mark.parametrize("kind", ["latents", "text"])
@pytest.mark.parametrize("damage", ["zeroed", "cut", "swapped"])
def test_a_damaged_cache_entry_is_made_again(job, kind, damage):
    job, log = job.replace(captions={"beach.png": "sks ball on the beach"}), Log()
    first = train(job)
    file, other, *_ = sorted(Path("cache", kind).rglob("*.safetensors"))
    data = file.read_bytes()
    file.write_bytes({"zeroed": data[:-999] + bytes(999), "cut": data[:-1], "swapped": other.read_bytes()}[damage])
    assert identical(first, train(job, log, output="again"))
    assert (log.codes[-1], log.text_of("damaged_cache").split()[0], file.read_bytes()) == ("damaged_cache", "1", data)


def fail_to_save(monkeypatch, is_full):
    write = tensorfiles.save_file

    def save(tensors, file, metadata):
        if "checkpoints" in str(file) and is_full():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(tensors, file, metadata)

    monkeypatch.setattr(tensorfiles, "save_file", save)
    monkeypatch.setattr(saver, "RETRY_SECONDS", 0)


def test_stop_on_a_full_disk_waits_for_room_as_it_says(job, monkeypatch):
    failures, log = iter(range(4)), Log(at_step=1)
    fail_to_save(monkeypatch, lambda: next(failures, None) is not None)
    assert train(job, log).step == 2
    assert "waiting_to_save" in log.codes
    assert (log.codes[-1], "step 2 of 4" in log.text_of("stopped")) == ("stopped", True)


@pytest.mark.skipif(sys.platform == "win32", reason="locks the folder itself")
def test_two_jobs_with_different_temporary_folders_cannot_share_an_output(job, monkeypatch):
    def start_another():
        monkeypatch.setattr("tempfile.tempdir", str(write_files("elsewhere", {"a": ""}).absolute()))
        with refused("run_is_busy"):
            train(job)
        refusals.append(True)

    refusals = []
    assert (train(job, Log(1, start_another)).finished, refusals) == (True, [True])


def test_the_users_pictures_in_the_output_folder_are_listed_and_its_own_are_not(job):
    output = write_files(Path(job.images, "more"), {"mine.png": noise_png(), "samples.txt": "a note"})
    job = job.replace(output=output, preview_every=4)
    expected = [("more/mine.png", "in the output folder; move it, or choose another output")]
    assert nbtrain.check(job).skipped == expected
    assert train(job).previews
    assert nbtrain.check(job).skipped == expected

"""`train_all`, `--set` and `compare`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import Log, command, identical, noise_png, pixel_gap, refused, train, write_files

import nbtrain
from nbtrain import UserError, events
from nbtrain.projects.project import Project
from nbtrain.runs.differences import differences


def test_a_job_with_a_mistake_is_reported_at_once_and_the_others_train(job, inline):
    begun, log = train(job, output="begun", steps=1).job, Log()
    jobs = [
        job,
        job.replace(output="b", images="gone"),
        "gone.toml",
        job,
        begun.replace(rank=2),
        job.replace(output="c", init_lora="x"),
    ]
    runs = nbtrain.train_all(jobs, log)
    first = log.of(events.Queue)[0]
    assert first.states == ["training", *["failed"] * 5]
    causes = ("gone", "Cannot read", "Job 1 writes", "rank: 4 -> 2", "init_lora")
    assert all(cause in error for cause, error in zip(causes, first.errors[1:], strict=True))
    assert [run.path.name for run in runs if run.finished] == ["run"]
    with refused("no_job_can_train", "Job 1 ", "Job 2 "):
        nbtrain.train_all(jobs[1:3], log)


def test_a_failure_is_passed_over_stop_ends_the_queue_and_the_same_call_continues(job, inline):
    own = write_files("own", {"a.png": noise_png()})
    jobs = [
        job.replace(output="a", steps=1),
        job.replace(output="b", images=own),
        job.replace(output="c"),
        job.replace(output="d"),
    ]

    class Mishaps(Log):
        def __call__(self, event):
            if isinstance(event, events.Queue) and event.states[1] == "training":
                (own / "a.png").write_bytes(b"cut off")
            super().__call__(event)

    runs = nbtrain.train_all(jobs, log := Mishaps(at_step=2))
    assert log.of(events.Queue)[-1].states == runs.states == ["finished", "failed", "stopped", "waiting"]
    assert [run.path.name for run in runs] == ["a", "c"] and "a.png" in str(runs.failures[Path("b").absolute()])
    assert not runs.finished and "b: failed: 1 problem" in repr(runs)

    (own / "a.png").write_bytes(noise_png())
    runs = nbtrain.train_all(jobs, Log())
    assert runs.finished and [run.resumed_from for run in runs] == [1, 0, 3, 0]
    assert identical(runs[2], runs[3])


def test_the_command_with_settings_for_all(job, inline, capsys):
    for name in "ab":
        job.replace(output=f"jobs/{name}").save(f"jobs/{name}.toml")
    write_files("here", {"a.png": noise_png()})
    changes = [
        "steps=2",
        "learning-rate = 1e-3",
        "flip=true",
        "prompt=[x] 5",
        "trigger=off",
        "images=here",
        "rank=",
        'preview_prompts=["a"]',
    ]
    flags = [word for change in changes for word in ("--set", change)]
    code, data, _ = command(capsys, "train", "jobs/a.toml", *flags, "jobs/b.toml")
    assert code == 0 and [one["step"] for one in data["runs"]] == [2, 2]
    assert data["runs"][0].keys() >= command(capsys, "train", "jobs/a.toml", *flags)[1].keys()
    made = nbtrain.Run("jobs/b").job
    assert (made.learning_rate, made.flip, made.prompt, made.rank, made.preview_prompts) == (
        1e-3,
        True,
        "[x] 5",
        8,
        ("a",),
    )
    assert made.images == str(Path("here").absolute())
    for flag, words in (
        ("rank", "Write name=value"),
        ("unet_lr=1", '"learning_rate"'),
        ("output=x", "Job 1 writes to"),
    ):
        code, _, errors = command(capsys, "train", "jobs/a.toml", "jobs/b.toml", "--set", flag)
        assert code == 2 and words in errors


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends a signal")
def test_real_workers_go_on_after_one_diverges_and_end_on_a_signal(job):
    changes = {
        "a": {"learning_rate": 1, "max_grad_norm": 1e9, "method": "full", "steps": 50},
        "b": {"steps": 10**5},
        "c": {},
    }
    for name, own in changes.items():
        job.replace(output=name, **own).save(f"{name}.toml")
    line = [sys.executable, "-m", "nbtrain", "train", "a.toml", "b.toml", "c.toml", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        for words in ("Job 2 of 3: b", "loss "):
            assert any(words in said for said in process.stderr)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert [one["state"] for one in json.loads(output)["runs"]] == ["failed", "stopped", "waiting"]
    assert process.returncode == 130


def test_compare_draws_each_run_from_the_same_seeds_under_the_settings_that_differ(job, inline, capsys):
    first = train(job, output="sweep/a", checkpoint_every=2)
    second = train(job, output="sweep/b", rank=2, learning_rate=0.01, sample_steps=3, checkpoint_minutes=9)
    grid = nbtrain.compare([first, "sweep/b", (first, 2)], "sks ball", 1, 5, score=False, on_event=Log())
    assert grid.labels == [
        "a, step 4: rank = 4, learning_rate = 0.003",
        "b, step 4: rank = 2, learning_rate = 0.01",
        "a, step 2: rank = 4, learning_rate = 0.003",
    ]
    drawn = [run.sample("sks ball", 1, 5, steps=2, on_event=Log())[0] for run in (first, second)]
    assert pixel_gap(*drawn) > 1
    assert all(one.resize((128, 128), 1).crop((0, 64, 128, 65)).tobytes() in grid.tobytes() for one in drawn)
    code, data, _ = command(capsys, "compare", "sweep", "--count", 1)
    assert code == 0 and Path(data["grid"]).is_file() and "dinov2-small" in data["reason"]  # the test Hub has no DINOv2
    records = [first.record.model_copy(update={"job": first.record.job | {"init_lora": f"/{name}/a"}}) for name in "uv"]
    assert differences(records) == [{"init_lora": "u/a"}, {"init_lora": "v/a"}]
    for runs, expected in (([], ["no_runs"]), ([(first, 3)], ["no_such_step", "[2, 4]"])):
        with refused(*expected):
            nbtrain.compare(runs)
    with pytest.raises(UserError, match=r"job\.output"):
        nbtrain.compare([job])


def test_a_project_or_one_of_its_runs_stands_for_all_attempts(job, inline):
    project = Project("project")
    project.update(**job.given() | {"output": "./run", "steps": 1})
    first = train(project.begin())
    project.update(prompt="a photo of zwx ball")
    project.exclude(nbtrain.check(job).photos[0].file)
    second = train(project.begin())
    for runs in (first, "project"):
        grid = nbtrain.compare(runs, count=1, score=False, on_event=Log())
        assert [row.name for row in grid.rows] == ["attempt 1", "attempt 2"]
    assert differences([first.record, second.record])[1] == {
        "prompt": "a photo of zwx ball",
        "photos and captions": "set 2",
    }

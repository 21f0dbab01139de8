"""Real worker processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.helpers import Log, command, identical, python, refused, train, wait_for

import nbtrain
from nbtrain import TrainingError, events
from nbtrain.core.errors import StoppedByUser
from nbtrain.kernel import warm_worker

posix_only = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")


def workers(pid=None):
    found = psutil.Process(pid).children(recursive=True)
    return [child for child in found if "Server().serve()" in " ".join(command_line(child))]


def command_line(child):
    try:
        return child.cmdline()
    except psutil.Error:
        return []


def has_ended(child):
    return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def started(job):
    job.replace(steps=10_000, checkpoint_every=2).save("job.toml")
    parent = subprocess.Popen(
        [sys.executable, "-m", "nbtrain", "train", "job.toml"], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    wait_for(Path("run/checkpoints/step-2").exists)
    return parent


@pytest.mark.slow
def test_train_fail_change_precision_and_train_again_in_one_process(job):
    job.replace(steps=2).save("job.toml")
    Path("peft.py").write_text("raise SystemExit('a file of the user shadows a package')")
    output = python("""
import sys, psutil, nbtrain
job = nbtrain.Job.load("job.toml")
try:
    nbtrain.train(job.replace(learning_rate=1, weight_decay=1e30, steps=9, output="wild"))
except nbtrain.TrainingError as error:
    print("failed:", "NaN" in str(error))
run = nbtrain.train(job.replace(precision="bf16"))
print(run.record.plan["precision"], "torch" in sys.modules, psutil.Process().children())
""")
    assert output.splitlines() == ["failed: True", "bf16 False []"]


def test_the_worker_goes_through_notebook_launcher(job, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import accelerate, pathlib\n"
        "launch = accelerate.notebook_launcher\n"
        "def noting(*args, **options):\n"
        "    pathlib.Path('launched').write_text(str(options['num_processes']))\n"
        "    launch(*args, **options)\n"
        "accelerate.notebook_launcher = noting\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))

    def faulty(event):
        if isinstance(event, events.Step):
            raise KeyError("a bug in the listener")

    with pytest.raises(KeyError):
        train(job, faulty, steps=10_000)
    assert Path("launched").read_text() == "1"
    assert nbtrain.Run("run").step >= 1


@posix_only
def test_the_stop_button_saves_and_a_second_press_ends_at_once(job):
    def press():
        signal.raise_signal(signal.SIGINT)

    stopped = train(job, Log(2, press), steps=10_000)
    assert stopped.step >= 2
    assert stopped.to_json()["weights"]
    assert not stopped.finished
    log = Log(stopped.step + 1, lambda: [press(), press()])
    with pytest.raises(StoppedByUser, match=f"step {stopped.step} "):
        train(job, log, steps=10_000)
    assert log[-1] == events.Finished(stopped=True)
    assert workers() == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@posix_only
def test_a_killed_worker_is_reported_as_ram_with_its_stage(job):
    with refused("killed", events.Stage.TRAINING.activity, "RAM", kind=TrainingError):
        train(job, Log(1, lambda: workers()[0].kill()), steps=10_000)


def test_a_dead_kernel_leaves_no_worker_and_loses_nothing_that_was_saved(job, request):
    parent = started(job)
    [worker] = workers(parent.pid)
    parent.kill()
    parent.wait()
    wait_for(lambda: has_ended(worker), 20)
    request.getfixturevalue("inline")
    steps = nbtrain.Run("run").step + 2
    resumed = train(job, steps=steps)
    assert resumed.resumed_from == steps - 2
    assert identical(resumed, train(job, steps=steps, output="unbroken"))


@posix_only
def test_the_command_saves_when_it_is_told_to_end(job):
    parent = started(job)
    parent.terminate()
    assert parent.wait(60) == 130
    assert nbtrain.Run("run").to_json()["weights"]


@pytest.mark.slow
def test_the_sampling_worker_stays_warm_until_it_is_idle_or_training_starts(job, monkeypatch, capsys):
    job.replace(steps=1).save("job.toml")
    code, result, progress = command(capsys, "train", "job.toml")
    assert (code, result["step"], result["resumed_from"], result["processes"]) == (0, 1, 0, 1)
    assert "Training:" in progress
    first, second, run = Log(), Log(), nbtrain.Run("run")
    run.sample("a ball", 1, on_event=first)
    run.sample("a box", 1, base=True, on_event=second)
    assert ["loading the model" in log.stages for log in (first, second)] == [True, False]
    [warm] = workers()
    with pytest.raises(KeyError):
        train(job, lambda event: isinstance(event, events.Planned) and {}["enough"], steps=2)
    assert has_ended(warm)
    run.sample("a ball", 1, on_event=Log())
    workers()[0].terminate()
    wait_for(lambda: not warm_worker._current.worker.is_alive(), 20)
    monkeypatch.setattr(warm_worker, "IDLE_SECONDS", 0.1)
    run.sample("a ball", 1, on_event=Log())
    wait_for(lambda: workers() == [], 20)


@posix_only
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_script_saves_and_ends_when_all_of_its_processes_are_told_to(job, monkeypatch, processes):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job.replace(steps=10_000, checkpoint_every=0, processes=processes, batch_size=2).save("job.toml")
    code = """
import nbtrain, psutil
def end_all(event):
    if isinstance(event, nbtrain.events.Step) and event.step == 3:
        for process in (*psutil.Process().children(recursive=True), psutil.Process(), psutil.Process()):
            process.terminate()
nbtrain.train("job.toml", end_all)
print("the next job")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, ""), done.stderr
    assert nbtrain.Run("run").step >= 3


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file sizes")
@pytest.mark.slow
def test_a_stop_whose_save_never_succeeds_says_what_was_lost(job):
    import resource

    def fill_the_disk_and_stop():
        workers()[0].rlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        signal.raise_signal(signal.SIGINT)

    def lose_the_worker_while_it_waits(event):
        log(event)
        if isinstance(event, events.Notice) and event.code == "waiting_to_save":
            workers()[0].kill()

    log = Log(2, fill_the_disk_and_stop)
    assert train(job, lose_the_worker_while_it_waits, steps=10_000, checkpoint_every=0).steps == []
    assert "killed" in log.codes
    assert all(f"step {step}" in log.text_of("stopped_unsaved") for step in (log.of(events.Step)[-1].step, 0))

"""Two real processes over gloo."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
from support.helpers import InlineWorker, Log, distance, identical, refused, train

import nbtrain
from nbtrain import events
from nbtrain.kernel import process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several processes need fork")


@pytest.fixture
def job(job, models, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return job.replace(model=models["sdxl"], learning_rate=1e-4, lr_schedule="linear", steps=6)


@pytest.fixture
def alone(monkeypatch):
    def run(job, log=None, **changes):
        with monkeypatch.context() as patch:
            patch.setattr(process, "Worker", InlineWorker)
            return train(job, log, **changes)

    return run


@pytest.mark.slow
def test_two_processes_share_class_images_and_uneven_steps_and_get_the_same_result(job, alone, monkeypatch):
    # One concept has class images and one has none, so a step holds 3 to 6 pictures.
    concept = {"images": f"{job.images}/beach.png", "prompt": "zwx ball", "class_prompt": "a ball", "repeats": 4}
    job = job.replace(
        concepts=[concept], num_class_images=10, gradient_accumulation=3, train_text_encoder=True, preview_every=3
    )
    logs = Log(), Log()
    together = train(job, logs[0], processes=2)
    assert (together.processes, together.class_images["generated"]) == (2, 10)
    monkeypatch.setenv("NBTRAIN_CACHE", "other-cache")
    assert distance(alone(job, logs[1], output="alone"), together) < 0.01
    ours, theirs = (log.of(events.Step) for log in logs)
    assert [step.learning_rate for step in ours] == [step.learning_rate for step in theirs]
    assert [step.loss for step in ours] == pytest.approx([step.loss for step in theirs], rel=1e-4)


@pytest.mark.slow
def test_the_fast_recipe_gives_the_same_result_though_most_steps_leave_a_process_idle(job, alone):
    job = job.replace(recipe="fast", class_prompt="a ball", num_class_images=0)
    alone(job, steps=2, lr_schedule="constant")
    together = train(job, lr_schedule="constant", processes=2, shard_optimizer=True)
    assert (together.processes, together.resumed_from) == (2, 2)
    assert distance(alone(job, lr_schedule="constant", output="alone"), together) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_sharded_state_resumes_under_any_process_count(job, alone, optimizer):
    job = job.replace(method="full", batch_size=3, optimizer=optimizer, lr_schedule="constant", ema=True)
    two = {"processes": 2, "shard_optimizer": True}
    alone(job, steps=2)
    assert train(job, steps=4, **two).record.plan["shard_optimizer"]
    assert distance(alone(job, output="alone"), alone(job)) < 0.05


@pytest.mark.slow
def test_two_processes_stop_together_and_continue_bit_for_bit(job):
    job = job.replace(processes=2, batch_size=3, steps=60)
    assert 2 <= train(job, Log(at_step=2)).step < 60
    assert identical(train(job), train(job, output="unbroken"))


def test_a_step_with_one_image_uses_one_process(job, alone):
    log = Log()
    assert alone(job, log, processes=2, steps=1).processes == 1
    assert "2 processes" in log.text_of("fewer_processes")


@pytest.mark.slow
def test_two_nodes_under_torchrun(job, alone):
    job = job.replace(batch_size=3, class_prompt="a ball")
    job.save("job.toml")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", *meeting]
    nodes = [
        subprocess.Popen(
            [*launch, "--node-rank", rank, "-m", "nbtrain", "train", "job.toml", "--json"],
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        outputs = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    assert [node.returncode for node in nodes] == [0, 0]
    assert (json.loads(outputs[0])["processes"], outputs[1]) == (2, b"")
    assert distance(alone(job, output="alone"), nbtrain.Run("run")) < 0.01


@pytest.mark.slow
def test_one_killed_process_of_two_is_reported_as_ram(job):
    def kill_one():
        *_, survivor, victim = psutil.Process().children()[-1].children()
        survivor.suspend()  # so that it meets torch's SIGTERM before its broken connection
        victim.kill()
        time.sleep(1)
        survivor.resume()

    with refused("killed", events.Stage.TRAINING.activity, "RAM", kind=nbtrain.TrainingError):
        train(job, Log(2, kill_one), processes=2, batch_size=2, steps=10_000)

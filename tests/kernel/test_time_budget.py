"""`minutes`, on a clock that the job's own events move on. benchmarks/time_budget.py uses the real one."""

from pathlib import Path

import pytest
from nbtrain_widgets import JobForm
from support.forms import fill, page
from support.helpers import Log, identical, refused, train

import nbtrain
from nbtrain import events
from nbtrain.worker.training.length import Pace

SECONDS = {events.Started: 30, events.Step: 10, events.Saved: 4, events.Preview: 20, events.Exported: 8}


class Clock:
    def __init__(self):
        self.now = 0.0

    def time(self):
        return self.now

    perf_counter = time


@pytest.fixture
def timed(inline, monkeypatch):
    """Return a function that trains, and gives the run, its events and the minutes that it took."""
    clock = Clock()
    for module in ("kernel.preflight", "worker.training.length"):
        monkeypatch.setattr(f"nbtrain.{module}.time", clock)

    def timed(job, stop_at=None, pace=1, **changes):
        log = Log(at_step=stop_at)
        began = clock.now

        def listen(event):
            clock.now += pace * SECONDS.get(type(event), 0)
            log(event)

        run = nbtrain.train(job.replace(**changes), listen)
        return run, log, (clock.now - began) / 60

    return timed


@pytest.fixture
def job(job):
    return job.replace(minutes=4, rank=1, sample_steps=1)


def full_size(model="sdxl", **settings):
    return nbtrain.Job(model=model, images="photos", output="run", prompt="a sks dog", class_prompt="a dog", **settings)


def test_it_stands_in_for_steps_and_epochs():
    with refused("invalid_setting", "minutes", setting="steps"):
        full_size(steps=5, minutes=5)
    with refused("invalid_setting", "minutes", setting="epochs"):
        full_size(epochs=5, minutes=5)
    assert full_size(minutes=5).replace(steps=9).minutes is None
    assert full_size(epochs=5).replace(minutes=9).epochs is None
    with refused("over_the_limit", setting="minutes"):
        nbtrain.plan(full_size(minutes=1e9), gpu="T4")


@pytest.mark.parametrize(
    "settings",
    [{}, {"minutes": 6, "preview_every": 100}, {"minutes": 6, "preview_every": 2, "checkpoint_every": 3}],
    ids=["plain", "a rare preview", "many previews and saves"],
)
def test_the_job_ends_within_a_tenth_of_its_minutes(job, timed, settings):
    run, log, minutes = timed(job, **settings)
    budget = job.replace(**settings).minutes
    assert 0.9 * budget <= minutes <= budget
    [fixed] = log.of(events.LengthFixed)
    assert (run.finished, run.step, run.job.steps, run.record.minutes) == (True, fixed.steps, fixed.steps, budget)
    assert log.of(events.Step)[-1].total == run.step


def test_a_resumed_run_keeps_its_length_on_a_slower_machine(job, timed):
    job = job.replace(lr_schedule="cosine")
    whole, _, _ = timed(job, output="whole")
    stopped, _, _ = timed(job, stop_at=whole.step - 3)
    assert (stopped.finished, stopped.job.steps) == (False, whole.step)
    resumed, log, _ = timed(job, pace=3)
    assert log.of(events.LengthFixed) == []
    assert identical(whole, resumed)

    again, log, _ = timed(job)
    assert (again.step, log.of(events.Step)) == (whole.step, [])


def test_the_length_is_found_in_a_checkpoint_if_the_record_is_lost(job, timed):
    stopped, _, _ = timed(job, stop_at=12)
    steps = stopped.job.steps
    Path(job.output, "run.json").unlink()
    run, log, _ = timed(job)
    assert (run.step, log.of(events.LengthFixed)) == (steps, [])


def test_a_run_keeps_its_spacing_of_previews_when_its_length_changes(job, inline):
    job = job.without("preview_every", "minutes").replace(steps=300, sample_steps=50)
    assert train(job, Log(at_step=1)).job.preview_every == 300
    assert nbtrain.plan(job.replace(steps=5000)).job.preview_every == 300
    assert nbtrain.plan(job.replace(steps=5000, output="new")).job.preview_every == 500


def test_a_run_that_stopped_while_it_was_timed_is_timed_again(job, timed):
    stopped, log, _ = timed(job, stop_at=2)
    assert (stopped.step, stopped.record.minutes, log.of(events.LengthFixed)) == (3, None, [])
    run, _, minutes = timed(job)
    assert (run.resumed_from, run.finished) == (3, True)
    assert 3.6 <= minutes <= 4


def test_more_minutes_train_on_for_the_difference_and_fewer_are_refused(job, timed):
    first, _, _ = timed(job)
    steps = first.step
    with refused("past_last_step", setting="minutes"):
        timed(job, minutes=3)
    longer, _, minutes = timed(job, minutes=7)
    assert (longer.resumed_from, longer.record.minutes, longer.record.segment.changes) == (steps, 7, [])
    assert 2.7 <= minutes <= 3


def test_a_machine_that_is_far_slower_than_planned_still_gets_a_file(job, timed):
    run, log, _ = timed(job, pace=10)
    assert (run.step, run.weights.is_file()) == (2, True)
    assert "too_few_steps" in log.codes


def test_the_pace_counts_the_saves_that_go_by_time():
    job = full_size("sd15", method="full", preview_every=0, checkpoint_minutes=10)
    # 3,000 s of steps, five saves by time, the last one, and an export of two more.
    assert Pace(step=2, save=60, preview=0).steps_within(3000 + 8 * 60, job, done=10) == 10 + 1500


@pytest.mark.slow
def test_two_processes_agree_on_the_length(job):
    run = train(job, log := Log(), minutes=0.4, batch_size=2, processes=2)
    [fixed] = log.of(events.LengthFixed)
    assert (run.finished, run.step, run.record.processes) == (True, fixed.steps, 2)


class TestThePlan:
    @pytest.mark.parametrize(("model", "minutes"), [("sd15", 10), ("sdxl", 45), ("z-image", 90)])
    def test_it_fills_the_minutes(self, model, minutes):
        plan = nbtrain.plan(full_size(model, minutes=minutes), gpu="T4")
        assert 0.97 * minutes <= plan.minutes - plan.times["install"] <= minutes
        assert (plan.quicker, plan.to_json()["steps"]) == (None, plan.job.steps)

    @pytest.mark.parametrize(("minutes", "setting"), [(22, "resolution"), (6, "model")])
    def test_too_few_come_with_a_job_for_which_they_are_enough(self, minutes, setting):
        job = full_size(minutes=minutes)
        plan = nbtrain.plan(job, gpu="T4")
        assert plan.job.steps < 400
        assert f"{setting} = " in plan.notes[-1]
        quicker = nbtrain.plan(job.replace(**plan.quicker), gpu="T4")
        assert (quicker.job.steps >= 400, quicker.quicker) == (True, None)

    def test_minutes_that_the_preparation_uses_up_are_refused_before_any_download(self, fake_card, hub):
        fake_card(("Tesla T4", 14910, 7.5))
        photos = nbtrain.practice_job().images
        with refused("too_few_minutes", setting="minutes"):
            train(full_size("sd15", minutes=0.5), images=photos)
        assert hub.downloads == []


class TestTheForm:
    @pytest.fixture
    def form(self):
        nbtrain.practice_job("project")
        return JobForm("project", model="z-image", category="dog", steps=2000)

    def test_a_long_job_is_flagged_until_it_gets_a_limit(self, form):
        assert "one visit" in page(form.time_limit)
        form.time_limit.control.value = 90
        assert (form.job.minutes, "steps" in form.job.given()) == (90, False)
        assert "one visit" not in page(form.time_limit)
        assert nbtrain.Job.load("project/job.toml").minutes == 90
        form.time_limit.control.value = 0
        assert form.job.minutes is None

    def test_it_shows_typed_minutes_and_offers_the_job_that_fits_them(self, form):
        fill(form, minutes="7.5")
        assert form.time_limit.control.value == 7.5
        form.time_limit.offer.click()
        assert (form.job.model, form.job.minutes, form.time_limit.quicker) == ("sd15", 7.5, {})

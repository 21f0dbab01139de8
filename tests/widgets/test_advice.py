"""The button that follows a verdict's advice."""

import pytest
from nbtrain_widgets import CheckpointPanel, DownloadPanel, JobForm
from support.helpers import Log, train

import nbtrain
from nbtrain.kernel.judges.subject import SubjectJudge
from nbtrain.scoring.rows import Row
from nbtrain.scoring.scores import Scores

pytestmark = pytest.mark.usefixtures("inline")
SHORT = {"steps": 4, "checkpoint_every": 2, "sample_steps": 2, "preview_every": 0}


@pytest.fixture
def scored_as(monkeypatch):
    """Have steps 2 and 4 get these likenesses, in a run that had its usual length."""

    def use(early, late, follows_prompt=1):
        rows = [Row(0, 0, 0, 1, 0, 0, 0, 0.01)]
        for step, likeness in ((2, early), (4, late)):
            rows.append(Row(step, 0, likeness, follows_prompt, 0, 0, likeness**2, 0.01))
        monkeypatch.setattr(SubjectJudge, "score", lambda *arguments: Scores(rows, "a test"))
        monkeypatch.setitem(nbtrain.settings.defaults.FOR_PRACTICE, "steps", nbtrain.settings.defaults.Default(4, ""))

    return use


def follow_advice(run):
    panel = CheckpointPanel(run)
    panel.recommend.click()
    label = panel.follow_advice.description
    panel.follow_advice.click()
    panel.follow_advice.click()  # a double click
    return panel, label


def form_and_run():
    nbtrain.practice_job("project")
    form = JobForm("project", model="practice", **SHORT)
    return form, nbtrain.train(form.ready_job(), Log())


def test_training_on_also_raises_the_forms_steps(scored_as):
    form, run = form_and_run()
    scored_as(0.2, 0.4)
    panel, label = follow_advice(run)
    assert (label, panel.run.path, panel.run.step, panel.run.resumed_from) == ("Train on to step 6", run.path, 6, 4)
    again = JobForm("project", model="practice", **SHORT)
    assert (form.job.steps, again.job.steps, again.job.output) == (6, 6, str(run.path))


def test_trying_again_starts_a_new_attempt_and_keeps_the_old(scored_as):
    form, run = form_and_run()
    scored_as(0, 0)
    download = DownloadPanel(run)
    panel, _ = follow_advice(run)
    assert (panel.run.path.name, download.run.path.name, run.step) == ("run-2", "run-2", 4)
    assert panel.run.job.learning_rate == form.job.learning_rate == pytest.approx(3 * run.job.learning_rate)


def test_a_run_without_a_form_is_tried_again_beside_itself(job, scored_as):
    run = train(job, **SHORT)
    scored_as(0.9, 0.9, follows_prompt=0.1)
    panel, label = follow_advice(run)
    assert (label, panel.run.path.name, panel.run.step, run.step) == ("Try again with steps = 2", "run-2", 2, 4)


def test_going_back_chooses_the_step_in_the_other_panels_and_deletes_nothing(job, scored_as):
    run = train(job, **SHORT)
    scored_as(0.9, 0.5)
    download = DownloadPanel(run)
    _, label = follow_advice(run)
    assert (label, download.step.value, run.steps) == ("Go back to step 2", 2, [2, 4])

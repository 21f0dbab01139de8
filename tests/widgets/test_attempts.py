"""Which attempt trains, the queue of variations, and panels that follow."""

import shutil
from pathlib import Path

import pytest
from nbtrain_widgets import CheckpointPanel, Dashboard, DownloadPanel, JobForm, PushPanel, SamplePanel
from support.forms import fill, page
from support.helpers import Log
from support.hub_server import Repo

import nbtrain


@pytest.fixture
def form(inline):
    nbtrain.practice_job("project")
    return JobForm("project", model="practice", steps=1, rank=1, preview_every=0, sample_steps=1, learning_rate=1e-3)


def train(form):
    return nbtrain.train(form.ready_job(), Log())


@pytest.fixture
def two_attempts(form):
    first = train(form)
    form.update(learning_rate=1e-4)
    return first, train(form)


def test_the_attempt_that_matches_is_continued_unless_another_is_chosen(form, two_attempts):
    first, second = two_attempts
    form.update(learning_rate=1e-3, steps=2)
    run = train(form)
    assert (run.path, run.resumed_from, second.step) == (first.path, 1, 1)

    form.update(steps=3)
    options = dict(form.outlook.control.options)
    assert [Path(output).name for output in options.values()] == ["run", "run-2", "run-3"]
    form.outlook.control.value = str(second.path)
    assert "learning_rate" in page(form.outlook)
    assert JobForm("project").ready_job().output == str(second.path)
    form.outlook.control.value = list(options.values())[-1]
    run = train(form)
    assert (run.path.name, run.resumed_from, train(form).path.name) == ("run-3", 0, "run-3")


def test_variations_are_queued_with_a_button_and_have_one_name_everywhere(form):
    first, box, board = train(form), form.queue_box, Dashboard()
    box.setting.value, box.values.value = "rank", "2, many"
    box.add.click()
    assert ("rank" in box.status.value, form.queued_jobs()) == (True, [])
    for setting, values in (("rank", "1, 2, 3"), ("steps", "2")):
        box.setting.value, box.values.value = setting, values
        box.add.click()
    box.rows.children[2].children[0].click()
    runs = nbtrain.train_all(JobForm("project").queued_jobs(), board)
    assert [(run.path.name, run.job.rank, run.step) for run in runs] == [("run-2", 2, 1), ("run-3", 1, 2)]
    assert [job.output for job in form.queued_jobs()] == [str(run.path) for run in runs]
    assert form.ready_job().output == str(first.path)

    panel = CheckpointPanel(first)
    names = ["attempt 1", "attempt 2", "attempt 3"]
    assert [name for name, _ in panel.attempt.options] == names
    assert runs.as_event().names == names[1:]
    assert [row.name for row in nbtrain.compare(first, count=1, score=False, on_event=Log()).rows] == names
    panel.compare_attempts.click()
    assert "the runs side by side" in panel.result.value


def test_panels_follow_the_attempt_that_last_trained_and_survive_a_deleted_one(form, two_attempts, monkeypatch):
    monkeypatch.setattr("nbtrain_widgets.panels.panel.DOUBLE_CLICK_SECONDS", 0)
    first, second = two_attempts
    panels = [kind(second) for kind in (SamplePanel, CheckpointPanel, DownloadPanel, PushPanel)]
    download = panels[2]
    form.update(learning_rate=1e-3, steps=2)
    train(form)
    for panel in panels:
        panel.refresh()
    assert {(panel.run.path, panel.step.value) for panel in panels} == {(first.path, 2)}
    download.attempt.value = str(second.path)
    download.refresh()
    assert download.run.path == second.path

    shutil.rmtree(second.path)
    download.download.click()
    assert (download.run.path, download.result.value) == (first.path, "")
    download.download.click()
    assert 'download="project-2.safetensors"' in download.result.value
    panels[0].attempt.value = str(second.path)
    assert [output for _, output in panels[0].attempt.options] == [str(first.path)]

    shutil.rmtree(first.path)
    download.download.click()
    assert "is gone" in page(download)
    train(form)
    download.refresh()
    download.download.click()
    assert 'download="project-2.safetensors"' in download.result.value


def test_a_panels_messages_name_its_own_controls(form, hub):
    run = train(form)
    sample, push = SamplePanel(run), PushPanel(run)
    sample.size.value = 50
    sample.draw.click()
    assert ("size" in sample.status.value, "width" in sample.status.value) == (True, False)
    hub.repos["me/open"] = Repo(private=False, commits=[{}])
    hub.repos["me/mine"] = Repo(private=True, commits=[{"README.md": b"mine"}])
    for repo, control in (("me/open", "public"), ("me/mine", "overwrite")):
        push.repo.value = repo
        for button in (push.preview, push.push):
            button.click()
            said = push.status.value + push.result.value
            assert f"&quot;{control}&quot;" in said
            assert "=True" not in said and "--" not in said
    with pytest.raises(nbtrain.UserError, match="public=True"):
        run.push("me/open", on_event=Log())


def test_while_one_field_is_wrong_the_others_keep_their_errors_and_defaults(form):
    fill(form, steps="many", learning_rate="-1", batch_size="")
    assert form.fields["steps"].error.value and form.fields["learning_rate"].error.value
    assert form.fields["batch_size"].control.placeholder.isdecimal()
    assert len(form.grid.published["page"]["tiles"]) == 6


def test_the_form_says_when_it_overrules_the_cell_and_can_obey_it(form):
    assert form.mistakes.overruled.value == ""
    fill(form, steps="400")
    again = JobForm("project", model="practice", steps=1)
    assert all(words in again.mistakes.overruled.value for words in ("steps = 1", "400"))
    again.mistakes.obey.click()
    assert (again.job.steps, again.mistakes.overruled.value) == (1, "")


def test_of_two_attempts_that_could_go_on_the_one_with_the_same_length_does(form):
    form.update(steps=3)
    stopped = nbtrain.train(form.ready_job(), Log(at_step=1))
    form.outlook.control.value = list(dict(form.outlook.control.options).values())[-1]
    form.update(steps=1)
    assert train(form).path != stopped.path
    form.update(steps=3)
    assert form.ready_job().output == str(stopped.path)

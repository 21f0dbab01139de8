"""The widgets, driven through their controls. These run on ipywidgets 7 and 8."""

import ast
import json
import re
import shutil
import threading
import types
import zipfile
from pathlib import Path

import ipywidgets
import pytest
from IPython.core.events import EventManager, available_events
from nbtrain_widgets import CheckpointPanel, Dashboard, DownloadPanel, JobForm, PushPanel, SamplePanel, dashboard, parts
from nbtrain_widgets.job_form import answers
from nbtrain_widgets.job_form.job_file import as_python
from support import hub_server
from support.forms import ask, everything_in, fill, page, upload
from support.helpers import Log, noise_png, press_stop, python, refused, train, write_files

import nbtrain
from nbtrain import Job, UserError, events
from nbtrain.core import hosts

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def form():
    return JobForm("project", model="practice")


def test_showing_the_form_imports_no_torch():
    write_files("project/photos", {"a.png": noise_png()})
    modules = python("import sys, nbtrain_widgets; repr(nbtrain_widgets.JobForm('project')); print(*sys.modules)")
    assert not {"torch", "diffusers", "transformers"} & set(modules.split())


def test_every_setting_has_a_place_and_only_plain_boxes_are_used(form):
    for fold in form.folds.values():
        assert fold.body.layout.display == "none"
        fold.heading.click()
    assert Job.model_fields.keys() - form.fields.keys() == {
        "model",
        "images",
        "concepts",
        "captions",
        "excluded",
    }
    assert not any(isinstance(part, ipywidgets.Tab | ipywidgets.Accordion) for part in everything_in(form))
    assert form.draft.settings == {"model": "practice"}


def test_the_first_screen_makes_a_job_for_each_kind(form):
    fill(form, name="zwx", category="dog", model="sdxl")
    assert (form.job.prompt, form.job.class_prompt, form.job.model) == ("a photo of zwx dog", "a photo of dog", "sdxl")
    assert form.job.output == str(Path("project/run").absolute())
    fill(form, kind="style")
    assert (form.job.prompt, form.job.class_prompt, form.job.flip) == ("a picture in zwx style", None, False)
    fill(form, kind="captioned")
    assert (form.job.prompt, form.questions["name"].layout.display) == (None, "none")


def test_a_mistake_shows_beside_its_field_and_is_not_clamped(form):
    fill(form, steps="-5", flip=True, preview_prompts="one\n\ntwo")
    assert "greater than or equal to 1" in form.fields["steps"].error.value
    with pytest.raises(UserError, match="steps"):
        form.job  # noqa: B018
    fill(form, steps="50", model="sd51")
    assert (form.fields["steps"].error.value, form.job.steps, form.job.flip, form.job.preview_prompts) == (
        "",
        50,
        True,
        ("one", "two"),
    )
    assert "Did you mean" in form.questions["model"].error.value
    fill(form, model="practice", images="nowhere")
    assert "does not exist" in form.questions["images"].error.value


def test_the_memory_bar_follows_the_job_and_offers_the_nearest_that_fits(form):
    fill(form, model="sd15")
    form.memory.card.value = "T4"
    small = form.memory.view.value
    assert all(words in small for words in ("It fits on the T4", "500 steps", "a download of", "precision fp16"))
    fill(form, model="sdxl", method="full")
    assert "does not fit" in form.memory.view.value
    assert form.memory.offer.layout.display is None
    form.memory.offer.click()
    assert (form.job.optimizer, form.fields["optimizer"].control.value, form.memory.offer.layout.display) == (
        "adafactor",
        "adafactor",
        "none",
    )
    assert small != form.memory.view.value
    fill(form, method="lora")
    assert form.job.optimizer == "auto"


def test_run_all_waits_for_photos(form):
    with pytest.raises(UserError, match="Add your photos") as caught:
        form.ready_job()
    assert len(caught.value._render_traceback_()) == 1
    write_files("project/photos", {"a.png": noise_png(), "b.png": b""})
    with pytest.raises(UserError, match=r"b\.png"):
        form.ready_job()
    Path("project/photos/b.png").unlink()
    assert form.ready_job() == Job.load("project/job.toml")


def test_uploads_are_kept_in_the_project_and_replace_nothing(form):
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("../../10_sks dog/c.png", noise_png(3))
    upload(form, {"a.png": noise_png(1), "../b.png": noise_png(2), "set.zip": Path("set.zip").read_bytes()})
    assert "Added 3 pictures" in page(form)
    upload(form, {"a.png": noise_png(4), "b.png": noise_png(2)})
    assert [photo.file for photo in nbtrain.check(form.job).photos] == [
        "a-2.png",
        "a.png",
        "b.png",
        "set/10_sks dog/c.png",
    ]


def test_a_caption_is_edited_without_touching_the_originals_and_markup_stays_text(form):
    mine = write_files("mine", {"a&b.png": noise_png(0, (32, 32)), "a&b.txt": MARKUP})
    fill(form, images=str(mine.absolute()), name=MARKUP)
    [fold] = [part for part in form.children if isinstance(part, parts.Fold) and "Python" in part.title]
    fold.toggle()
    assert "<img src=x" not in page(form)
    assert all(words in page(form) for words in ("a&amp;b.png", "smaller than the resolution", "&lt;img src=x"))
    ask(form.grid, "edit", file="a&b.png", caption=f"{MARKUP}, edited")
    assert [photo.caption for photo in nbtrain.check("project/job.toml").photos] == [f"{MARKUP}, edited"]
    assert {file.name: file.read_bytes() for file in mine.iterdir()} == {
        "a&b.png": noise_png(0, (32, 32)),
        "a&b.txt": MARKUP.encode(),
    }


def test_the_form_comes_back_after_a_restart_even_half_filled(form):
    fill(form, category="dog", rank="16", steps="many")
    again = JobForm("project", model="practice")
    assert (again.draft, again.questions["category"].control.value) == (form.draft, "dog")
    fill(again, steps="")
    assert (JobForm("project").job, again.job.rank) == (again.job, 16)


def test_job_files_are_loaded_and_the_python_is_equal(form, job):
    job = job.replace(prompt='it\'s "sks"', concepts=[{"images": "cats", "prompt": "zwx"}]).anchored()
    fill(form, kind="style", category="dog")
    job.save("other.toml")
    form.load("other.toml")
    assert form.job == job
    space = {"nbtrain": nbtrain}
    exec(as_python(form.job).rpartition("\n")[0], space)
    assert space["job"] == job
    job.replace(steps=77).save("project/job.toml")
    assert JobForm("project").job.steps == 77


class Screen:
    """Stands in for the notebook's outputs."""

    def __init__(self, monkeypatch):
        self.updates = []
        monkeypatch.setattr(hosts, "in_notebook", lambda: True)
        monkeypatch.setattr("IPython.display.display", lambda *arguments, **options: self)

    def update(self, bundle, raw):
        self.updates.append((threading.current_thread(), bundle.get("text/html", bundle["text/plain"])))


def test_the_dashboard_draws_from_the_cell_at_a_bounded_rate(job, inline, monkeypatch):
    monkeypatch.setattr(dashboard, "REDRAW_SECONDS", 3600)
    screen, board = Screen(monkeypatch), Dashboard()
    train(job, board, steps=40, preview_every=20, mirror=True, memory_limit=1)
    assert {thread for thread, _ in screen.updates} == {threading.main_thread()}
    assert len(screen.updates) < 15
    summary = "".join(content for _, content in screen.updates[-3:])
    assert all(
        words in summary
        for words in ("Finished at step 40 of 40", "GiB planned, ", "Saved: step 40", "Mirrored: step 40", "loss curve")
    )
    assert board._repr_html_().count("<figure") == 2
    board(events.Recovered(MARKUP))
    assert "&lt;img" in screen.updates[-1][1]
    assert "Finished" not in screen.updates[-1][1]


def test_the_dashboard_shows_the_whole_history_after_a_restart(job, inline, monkeypatch):
    Screen(monkeypatch)
    job, first, resumed, again = (
        job.replace(preview_every=2, checkpoint_every=2, mirror=True),
        *(Dashboard() for _ in "abc"),
    )
    train(job, first)
    shutil.rmtree("cache")
    nbtrain.train(job.replace(steps=6, learning_rate=0.1), resumed, from_step=2)
    train(job, again, steps=6, learning_rate=0.1)
    assert resumed.training[:2] == first.training[:2]
    assert resumed.training[3] != first.training[3]
    assert (again.training, again.validation) == (resumed.training, resumed.validation)
    assert [step for step, _ in again.previews] == [step for step, _ in resumed.previews] == [2, 4, 6]
    assert "Finished at step 6 of 6" in again._repr_html_()


def test_progress_in_a_notebook_leaves_text_and_no_widget(job, inline, hub, models, monkeypatch):
    hub.publish("maker/base", models["sd15"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("downloads").absolute()))
    screen = Screen(monkeypatch)
    nbtrain.train(job.replace(model="maker/base"))
    lines = "\n".join(text for _, text in screen.updates)
    assert re.search(r"(?s)safetensors: 100%.*Training: 100%", lines)


def test_the_class_image_cell_stops_with_a_sentence_and_rests_once_the_run_is_done(job, inline):
    def stop_at_the_first(event):
        if event == events.Progress(events.Stage.CLASS_IMAGES, 0, 3):
            raise KeyboardInterrupt

    job, log = job.replace(class_prompt="a ball", steps=1), Log()
    with pytest.raises(KeyboardInterrupt) as caught:
        nbtrain.cache_priors(job, stop_at_the_first)
    assert caught.value._render_traceback_()[0].startswith("Stopped.")
    train(job)
    assert (len(nbtrain.cache_priors(job, log)), log.of(events.Planned)[0].duration) == (3, "")
    shutil.rmtree("cache")
    assert nbtrain.cache_priors(job, Log()) == []


def test_outside_a_notebook_the_dashboard_is_a_progress_bar(job, inline, capsys):
    train(job, Dashboard())
    assert "Training: 100%" in capsys.readouterr().err


def test_tensorboard(job, inline):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log = Log()
    train(job, log, trackers="tensorboard", preview_every=2)
    stored = EventAccumulator("run/logs/run").Reload()
    assert [point.value for point in stored.Scalars("loss")] == pytest.approx(
        [step.loss for step in log.of(events.Step)]
    )
    assert [point.step for point in stored.Scalars("validation_loss")] == [2, 4]
    with pytest.raises(UserError, match="pip install comet_ml"):
        train(job, trackers="comet_ml", output="other")


def test_the_panels_act_only_when_clicked(job, inline, hub):
    run = train(job, checkpoint_every=2)
    panels = sample, checkpoints, download, push = (
        SamplePanel(run),
        CheckpointPanel(run),
        DownloadPanel(run),
        PushPanel(run),
    )
    assert not (run.path / "samples").exists()
    sample.prompt.value, sample.numbers["count"].value = MARKUP, 0
    sample.draw.click()
    assert "count: should be" in sample.status.value
    sample.numbers["count"].value = 2
    sample.draw.click()
    assert (sample.result.value.count("<figure"), "<img src=x" in sample.result.value) == (2, False)
    checkpoints.compare.click()
    assert "side by side" in checkpoints.result.value
    download.step.value = 2
    download.download.click()
    assert 'download="run-2.safetensors"' in download.result.value
    push.repo.value = "me/ball"
    push.preview.click()
    assert ("Nothing was sent" in push.result.value, hub.repos) == (True, {})
    push.push.click()
    assert hub.repos["me/ball"].private
    assert all(repr(panel) for panel in panels)
    state = json.dumps([part.get_state() for panel in panels for part in everything_in(panel)], default=str)
    assert hub_server.WRITE_TOKEN not in state


def test_every_panel_can_pick_an_attempt(form, inline):
    nbtrain.practice_job("project")
    form.update(steps=1, preview_every=0, rank=1)
    first = nbtrain.train(form.ready_job(), Log())
    form.update(steps=2, rank=2)
    assert "starts attempt 2" in page(form)
    panel = DownloadPanel(nbtrain.train(form.ready_job(), Log()))
    panel.attempt.value = str(first.path)
    panel.download.click()
    assert 'download="project-1.safetensors"' in panel.result.value


def test_panels_follow_the_run_and_show_only_what_still_holds(job, inline, hub, monkeypatch):
    shell = types.SimpleNamespace(events=EventManager(None, available_events))
    monkeypatch.setattr(hosts, "_shell", lambda: shell)
    run = train(job, Log(at_step=2), checkpoint_every=2)
    sample, download, push = SamplePanel(run), DownloadPanel(run), PushPanel(run)
    with refused("run_is_unfinished", "step 3 of 4"):
        run.require_finished()
    sample.numbers["strength"].value, sample.numbers["count"].value = 0.5, 1
    sample.draw.click()
    assert "(step 3, strength 0.5) The run is unfinished" in sample.result.value
    assert ("unfinished" in page(push), "unfinished" in repr(run)) == (True, True)
    download.download.click()
    download.step.value = 2
    assert download.result.value == ""

    train(job, checkpoint_every=2).sample(job.prompt, 2, on_event=Log())
    shell.events.trigger("post_run_cell", None)
    assert (push.step.value, download.step.value, "unfinished" in page(push)) == (4, 2, False)
    push.repo.value = "me/ball"
    push.preview.click()
    next(iter(push.gallery.ticks.values())).value = False
    push.push.click()
    push.push.click()
    [files] = hub.repos["me/ball"].commits
    assert (files["ball.safetensors"], "images/1.png" in files) == (run.export(4).read_bytes(), False)
    push.repo.value = "not a name"
    push.push.click()
    assert (push.result.value, "not a repo" in push.status.value) == ("", True)

    monkeypatch.setattr(run, "sample", lambda *arguments, **options: press_stop())
    sample.draw.click()
    assert "Stopped" in sample.status.value


def test_the_dashboard_shows_the_queue_and_each_jobs_end(job, inline, monkeypatch):
    screen, board = Screen(monkeypatch), Dashboard()

    def stop_the_second(event):
        board(event)
        if isinstance(event, events.Step) and board.title == "b" and event.step == 1:
            raise KeyboardInterrupt

    nbtrain.train_all([job.replace(output=name) for name in ("<i>a", "b", "c")], stop_the_second)
    shown = "".join(content for _, content in screen.updates)
    assert "&lt;i&gt;a: Finished at step 4" in shown and "<i>" not in shown
    assert all(
        words in board._repr_html_()
        for words in ("1 of 3 finished", "2. b: stopped", "3. c: waiting", "b: Stopped at step 2")
    )


def test_a_pasted_recipe_keeps_the_projects_photos_and_can_be_undone(job):
    form = JobForm("project", model="practice", images=job.images, steps=7, captions={"a.png": "mine"})
    before, key = form.job, "0123456789abcdef" * 2
    form.recipe.toggle()
    [box] = form.recipe.body.children
    box.text.value = (
        f"train_network.py --pretrained_model_name_or_path practice --train_data_dir /gone --wandb_api_key {key}"
    )
    assert key not in box.text.value
    box.take.click()
    assert (form.job.steps, form.job.targets, form.job.alpha) == (1600, "kohya", 1)
    assert all(getattr(form.job, name) == getattr(before, name) for name in ("images", "output", "prompt", "captions"))
    assert "wandb_api_key" in box.report.value and "/gone" not in box.report.value
    box.undo.click()
    assert form.job == before
    box.text.value = "train_network.py --network_dim=many"
    box.take.click()
    assert "has to be a number" in box.report.value and form.job == before


def test_the_recipe_switch_names_what_overrules_it_and_clears_that():
    form = JobForm("new", model="practice", kind="style", recipe="classic", optimizer="auto")
    assert "stay with either" not in page(form.switch)
    form.update(steps=77, ema=False)
    form.switch.control.value = "fast"
    assert "stay with either recipe: steps, ema." in page(form.switch)
    form.switch.reset.click()
    assert (form.project.resolved.job.steps, form.project.resolved.job.ema) == (190, True)
    assert form.switch.reset.layout.display == "none"
    assert "190 steps" in page(form.memory)
    form.switch.undo.click()
    assert (form.job.steps, form.job.ema, form.switch.undo.layout.display) == (77, False, "none")
    form.switch.reset.click()
    form.update(steps=88)
    assert form.switch.undo.layout.display == "none"


def test_the_switch_gives_the_planned_time_of_both_recipes(job):
    form = JobForm("new", images=job.images, category="ball")
    form.memory.card.value = "T4"
    assert form.switch.control.value == "classic"
    for recipe in ("classic", "fast"):
        minutes = round(nbtrain.plan(form.job.replace(recipe=recipe), gpu="T4").minutes)
        assert re.search(rf"(?i){recipe}\D*{minutes} min", page(form.switch))


def final_captions(form):
    return [(photo.caption, photo.repeats) for photo in nbtrain.check(form.ready_job()).photos]


@pytest.mark.parametrize(("answer", "repeats"), [(True, [12, 1]), (False, [1, 1])])
def test_numbered_folders_are_asked_about_and_a_button_answers(form, answer, repeats):
    form.receive({"1_beach/a.png": noise_png(1), "12_june/b.png": noise_png(2)})
    assert form.answers.buttons.keys() == {("kohya_folders", True), ("kohya_folders", False)}
    with pytest.raises(UserError, match="kohya_folders"):
        form.ready_job()
    form.answers.buttons["kohya_folders", answer].click()
    assert final_captions(form) == [("a photo of sks", count) for count in repeats]
    assert (form.answers.children, Job.load("project/job.toml").kohya_folders) == ((), answer)


@pytest.mark.parametrize(("answer", "name"), [("Bruno", "Bruno"), ("off", "")])
def test_a_trigger_in_doubt_is_asked_about_and_becomes_the_name(form, answer, name):
    form.receive({"a.png": noise_png(1)})
    form.update(prompt="a photo of my fluffy Bruno")
    assert [answer for _, answer in form.answers.buttons] == ["fluffy", "Bruno", "off"]
    form.answers.buttons["trigger", answer].click()
    assert (form.ready_job().trigger, form.questions["name"].control.value) == (answer, name)


def test_the_name_field_answers_too_also_after_a_job_file_was_loaded(form, job):
    job.replace(prompt="a photo of my fluffy Bruno").anchored().save("other.toml")
    form.load("other.toml")
    fill(form, name="Bruno")
    assert (form.answers.buttons, form.ready_job().trigger) == ({}, "Bruno")


def test_names_that_no_photo_has_stop_the_job_until_they_are_taken_out(form):
    form.receive({"a.png": noise_png(1), "b.png": noise_png(2)})
    form.update(excluded=["b.png", "A.jpg"], captions={"a.png": "sks, mine", "gone.png": "sks, gone"})
    assert (form.project.problems().keys(), form.mistakes.forget.layout.display) == ({"excluded", "captions"}, None)
    form.mistakes.forget.click()
    assert (final_captions(form), form.mistakes.forget.layout.display) == ([("sks, mine", 1)], "none")


def test_an_unused_setting_is_marked_at_its_field(form):
    fill(form, method="full", rank="32")
    assert (form.project.problems(), form.fields["rank"].error.layout.display) == ({}, None)
    fill(form, method="lora")
    assert form.fields["rank"].error.layout.display == "none"


def test_every_question_has_its_own_wording():
    asked = set()
    for file in Path(nbtrain.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("findings.ask"):
                asked.add(ast.literal_eval(node.args[3]))
    assert asked == answers._WORDINGS.keys()

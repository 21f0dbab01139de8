"""Nothing shaped like a token is taken, stored or repeated."""

import json
import shutil
from pathlib import Path

import pytest
from nbtrain_widgets import JobForm, PushPanel, SamplePanel
from nbtrain_widgets.job_form.job_file import JobFileBox
from support.forms import ask, everything_in
from support.helpers import Log, noise_png, refused, train, write_files

import nbtrain
from nbtrain import Concept, Job, Run

SECRET = "w" * 34
TOKEN = f"hf_{SECRET}"
BASIC = {"model": "sd15", "images": "photos", "output": "run"}


def leaks(*widgets):
    def states(widget):
        return [widget.get_state(), *(state for child in getattr(widget, "children", ()) for state in states(child))]

    files = [file for file in Path().rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    return files + [state for widget in widgets for state in states(widget) if SECRET in str(state)]


@pytest.mark.parametrize(
    "settings",
    [
        *({name: f" {TOKEN}\n"} for name in Job.model_fields),
        {TOKEN: 1},
        {"output": Path("runs", TOKEN)},
        {"captions": {"a.png": f"a dog, {TOKEN}"}},
        {"preview_prompts": ["a dog", TOKEN]},
        {"concepts": [Concept(images="cats", prompt=TOKEN)]},
        {"model": f"https://example.com/download/1?type=Model&token={SECRET}"},
        {"model": f"https://me:{SECRET}@example.com/model"},
        {"hub_repo": f"ghp_{SECRET}"},
    ],
    ids=lambda settings: next(iter(settings))[:12],
)
def test_every_field_refuses_one_without_repeating_it(settings):
    with refused("holds_token") as caught:
        Job(**BASIC | settings)
    assert SECRET not in str(caught.value)


def test_what_only_resembles_one_is_taken():
    job = Job(**BASIC | {"images": "hf_downloads/my_long_folder_name_of_many_dogs", "revision": "a1" * 20})
    assert job.replace(prompt="a token of love, hf_dog", hub_repo="hf_user/dog").prompt
    hashed = "0cc175b9c0f1b6a831c399e269772661"
    assert job.replace(output=f"runs/hf_{hashed}", captions={f"laughs_{hashed}.png": f"laughs_{SECRET}"}).captions


def test_the_form_wipes_it_wherever_it_is_typed():
    write_files("project/photos", {"a.png": noise_png()})
    form = JobForm("project", model="practice")
    for fold in form.folds.values():
        fold.heading.click()
    controls = [form.questions["name"].control, form.questions["images"].control, form.fields["hub_repo"].control]
    for control in controls:
        control.value = TOKEN
        assert "looks like an access token" in form.status.value
        assert leaks(form) == []
    ask(form.grid, "edit", file="a.png", caption=TOKEN)
    assert "looks like an access token" in form.grid.pages.view()["message"]
    assert leaks(form) == []
    form.children[-1].heading.click()
    [job_file] = [part for part in everything_in(form) if isinstance(part, JobFileBox)]
    box, load, _ = job_file.children[0].children
    box.value = TOKEN
    load.click()
    form.update(hub_repo=TOKEN)
    assert (leaks(form), form.ready_job().hub_repo) == ([], None)
    for attempt in (lambda: JobForm("project", name=TOKEN), lambda: nbtrain.project(TOKEN)):
        with refused("holds_token"):
            attempt()


def test_one_that_an_earlier_release_stored_is_dropped_and_the_rest_opens(job, inline):
    write_files("project", {"form.json": json.dumps({"format": 1, "settings": {"hub_repo": TOKEN, "steps": 7}})})
    form = JobForm("project")
    form.update(seed=1)
    assert (form.job.steps, leaks(form)) == (7, [])
    file = train(job, steps=1).path / "run.json"
    file.write_text(
        file.read_text().replace("a photo of sks ball", f"sks {TOKEN}").replace('"format": 3', '"format": 1')
    )
    shutil.rmtree("run/checkpoints")
    assert Run("run").job.prompt == "sks ..."


def test_samples_and_panels_refuse_one(job, inline):
    run = train(job, steps=1)
    for options in ({"prompt": TOKEN}, {"prompt": "a ball", "negative_prompt": TOKEN}):
        with refused("holds_token"):
            run.sample(**options, on_event=Log())
    sampling, pushing = SamplePanel(run), PushPanel(run)
    sampling.prompt.value = pushing.repo.value = TOKEN
    sampling.draw.click()
    pushing.push.click()
    assert ["access token" in panel.status.value for panel in (sampling, pushing)] == [True, True]
    assert leaks(sampling, pushing) == []

"""The form, `check`, `plan` and `train` agree on any job."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st
from support.helpers import Log, codes, noise_png, write_files

import nbtrain
from nbtrain import Job, Run, UserError
from nbtrain.projects.project import Project
from nbtrain.resolving import changes

LAYOUTS = [
    ["a.png", "b.png", "c.png"],
    ["3_sks ball/a.png", "2_sks ball/b.png"],
    ["1_beach/a.png", "12_june/b.png"],
    ["before/a.png", "after/a.png", "before/b.png", "after/b.png"],
    ["train/a.png", "train/b.png", "test/c.png"],
]
CAPTIONS = [{}, {"a.txt": "{red|blue} ball"}, {"metadata.csv": "file_name,licence\na.png,CC BY"}]
SETTINGS = {
    "prompt": ["a photo of sks ball", "a photo of sks ball", "a photo of my fluffy Bruno"],
    "trigger": ["zwx", "off"],
    "class_prompt": ["a photo of ball"],
    "recipe": ["fast"],
    "method": ["full"],
    "epochs": [2, 0.5],
    "batch_size": [2],
    "repeats": [3, 400],
    "degrade": [2],
    "sources": ["auto", "off"],
    "kohya_folders": [True, False],
    "caption_column": ["off"],
    "add_trigger": [True],
    "excluded": [["b.png"]],
    "resolution": [32],
}


@st.composite
def jobs(draw):
    """Return the files of a folder of photos, and a job's settings."""
    files = {name: noise_png(seed) for seed, name in enumerate(draw(st.sampled_from(LAYOUTS)))}
    names = {"prompt", *draw(st.sets(st.sampled_from(sorted(SETTINGS)), max_size=5))}
    return files | draw(st.sampled_from(CAPTIONS)), {
        name: draw(st.sampled_from(SETTINGS[name])) for name in sorted(names)
    }


def outcome(function, *arguments):
    """Return the call's result, and the codes that it is refused with."""
    try:
        return function(*arguments), set()
    except UserError as error:
        return None, set(codes(error.findings))


def begun(job):
    """Train for one step."""
    nbtrain.train(job, Log(at_step=1))
    return Run(job.output)


@pytest.mark.usefixtures("inline")
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(jobs())
def test_the_form_check_plan_and_train_agree(drawn):
    files, chosen = drawn
    folder = Path(tempfile.mkdtemp(dir=".")).absolute()
    quick = {"model": "practice", "images": write_files(folder / "data", files), "preview_every": 0}
    quick |= {"num_class_images": 1, "sample_steps": 1}
    job, _ = outcome(lambda: Job(output=folder / "project/run", **quick | chosen))
    if job is None:
        event("no job")
        return
    job.save(folder / "job.toml")
    project = Project(folder / "project")
    project.load(folder / "job.toml")
    project.look()

    report, refused = outcome(nbtrain.check, job)
    plan, plan_refused = outcome(nbtrain.plan, job)
    assert set(codes(project.errors())) == refused
    run, train_refused = outcome(begun, job)
    assert train_refused == refused
    assert plan_refused <= refused  # a plan needs no photos
    event(f"refused: {sorted(refused)}")
    if refused:
        assert not Path(job.output).exists()
        return

    shown = project.resolved
    assert shown.job.model_dump() == plan.job.model_dump()
    assert run.job.model_dump() == plan.job.model_dump() | {"quantize": plan.setup.quantize}
    assert shown.data.photos == report.photos
    assert changes.photo_fingerprints(report.photos, report.own_class_images) == run.record.photos
    assert shown.data.triggers == report.triggers == run.record.triggers
    shutil.rmtree(folder)

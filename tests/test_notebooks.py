"""The tutorials, under Run All in a real kernel."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from support.helpers import write_files

import nbtrain

HOME = Path(__file__).parents[1] / "notebooks"
GPU_NOTEBOOKS = {
    "sd15_lora": ("my-subject", "sd15", {}),
    "sd15_full_dreambooth": ("my-full-model", "sd15", {}),
    "sdxl_lora": ("my-sdxl-subject", "sdxl", {}),
    "flux_lora": ("my-flux-subject", "flux2-klein", {}),
    "captioned_dataset": ("my-data-set", "sd21", {"beach.txt": "a ball on the beach"}),
}


def read(name):
    return nbformat.read(HOME / f"{name}.ipynb", 4)


def run_all(notebook, *more):
    notebook.cells += map(nbformat.v4.new_code_cell, more)
    NotebookClient(notebook, timeout=600, kernel_name="python3", resources={"metadata": {"path": "."}}).execute()
    return json.dumps([cell.get("outputs") for cell in notebook.cells])


@pytest.mark.parametrize("name", ["quickstart", *GPU_NOTEBOOKS])
def test_notebooks_are_clean_and_share_one_install_cell(name):
    notebook = read(name)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    assert code[0].source.replace(', "datasets>=4"', "") == read("quickstart").cells[1].source
    assert not re.search(r"pip install\s+nbtrain|\"nbtrain\"\]", json.dumps(notebook))
    assert notebook.metadata.get("colab", {}).get("gpuType") == (None if name == "quickstart" else "T4")


def test_the_install_cell_takes_a_wheel_then_a_checkout_then_the_git_url(monkeypatch):
    cell, installed = read("quickstart").cells[1].source, []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("subprocess.run", lambda command, check: installed.append(str(command[-1])))
    with pytest.raises(SystemExit, match="Upload nbtrain's wheel"):
        exec(cell, {})
    for files in ({}, {"nbtrain/job.py": ""}, {"nbtrain-0.1.0-py3-none-any.whl": ""}):
        write_files(".", files)
        exec(cell.replace('GIT_URL = ""', 'GIT_URL = "file:///clone"').partition("import nbtrain\n")[0], {})
    assert installed == ["git+file:///clone", str(Path.cwd()), str(Path.cwd() / "nbtrain-0.1.0-py3-none-any.whl")]


@pytest.mark.slow
def test_the_quickstart_runs_straight_through_and_pushes_only_when_asked(hub):
    notebook = read("quickstart")
    ask = "panel = PushPanel(run); panel.repo.value = 'me/ball'; panel.push.click()"
    outputs = run_all(notebook, ask, "import sys; assert 'torch' not in sys.modules")
    assert all(words in outputs for words in ("class images: ", "Finished at step", "loss curve", "in the snow"))
    assert [(name, len(repo.commits)) for name, repo in hub.repos.items()] == [("me/ball", 1)]


@pytest.mark.slow
@pytest.mark.parametrize("name", GPU_NOTEBOOKS)
def test_a_gpu_notebook_waits_for_photos_and_then_runs_with_a_small_model(name, models, hub):
    project, family, files = GPU_NOTEBOOKS[name]
    notebook = read(name)
    with pytest.raises(CellExecutionError):
        run_all(notebook)
    [stop] = [output for cell in notebook.cells for output in cell.get("outputs", []) if output.output_type == "error"]
    assert stop.traceback == ["Add your photos in the form above, then run all cells again."]

    photos = Path(nbtrain.practice_job(project).images)
    write_files(photos, {f"{file.stem}.txt": "a ball" for file in photos.glob("*.png") if files} | files)
    notebook = read(name)
    [form] = [cell for cell in notebook.cells if "form = JobForm" in cell.source]
    small = {"model": str(models[family]), "steps": 3, "num_class_images": 2, "sample_steps": 2}
    form.source += f"\nform.questions['category'].control.value = 'ball'\nform.update(**{small!r})"
    assert "Finished at step 3 of 3" in run_all(notebook)
    run = nbtrain.Run(f"{project}/run")
    assert (run.job.method == "full", run.class_images["reused"], hub.repos) == (
        "full" in name,
        0 if files else 2,
        {},
    )

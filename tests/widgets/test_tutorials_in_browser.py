"""Run All on every tutorial, as committed and as `nbtrain notebook` writes it, in Chromium with a throttled CPU.

Each tutorial meets both front ends: a JupyterLab without anywidget, and the stand-in for Colab's widget manager.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import browser, scenes
from support.captioners import tagger
from support.helpers import write_files
from support.hub_server import READ_TOKEN, WRITE_TOKEN
from support.machines import Machine

import nbtrain
from nbtrain.practice.demo import PHOTO_SCENES
from nbtrain.sharing.tutorials import TUTORIALS

pytestmark = pytest.mark.slow
HOME = Path(__file__).parents[2] / "notebooks"
THROTTLE = 3
FEW_STEPS = {"steps": 3, "sample_steps": 2}
# The project, the family of the small model, and the host of the committed tutorial.
FULL_SIZE = {
    "sd15_lora": ("my-subject", "sd15", "colab"),
    "sd15_full_dreambooth": ("my-full-model", "sd15", "kaggle"),
    "sdxl_lora": ("my-sdxl-subject", "sdxl", "colab"),
    "sdxl_character": ("my-character", "sdxl", "colab"),
    "flux_lora": ("my-flux-subject", "flux2-klein", "kaggle"),
    "captioned_dataset": ("my-data-set", "sd21", "colab"),
}
PRACTICE = ("quickstart", "pairs")


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """Open notebooks in one browser, on one server for each front end."""
    root = tmp_path_factory.getbasetemp()
    servers = {}
    with ExitStack() as stack:
        chromium = stack.enter_context(browser.chromium())

        @contextmanager
        def open_notebook(path, machine, front_end):
            if front_end not in servers:
                serving = browser.served(root, colab_manager=front_end == "colab")
                servers[front_end] = stack.enter_context(serving)
            server = servers[front_end]
            try:
                with server.opened(chromium, path, THROTTLE, kernel_of(machine)) as page:
                    yield page
            finally:
                server.end_kernels()

        yield open_notebook


def kernel_of(machine):
    kernel = machine.fresh_kernel()
    if machine.bare:
        kernel["env"]["PIP_NO_DEPS"] = "1"  # .ci/colab installs the wheel's dependencies
    elif checkout := os.environ.get("PYTHONPATH"):
        kernel["env"]["PYTHONPATH"] += os.pathsep + checkout
    return kernel


def committed(name, settings):
    """Copy a tutorial, with one more line that makes its job small, and return the copy's path."""
    notebook = nbformat.read(HOME / f"{name}.ipynb", 4)
    [cell] = [cell for cell in notebook.cells if "form = JobForm" in cell.source]
    cell.source = cell.source.removesuffix("form") + f"form.update(**{settings!r})\nform"
    notebook.cells.append(nbformat.v4.new_code_cell("import sys; assert 'torch' not in sys.modules"))
    path = Path(f"{name}.ipynb")
    nbformat.write(notebook, path)
    return path


def written(name, settings):
    """Have nbtrain write a lesson with these changes to the tutorial's settings. Its project is "lesson"."""
    lines = [f"{setting} = {value!r}" for setting, value in settings.items()]
    write_files(".", {"job.toml": "\n".join(lines)})
    return nbtrain.notebook(name, "job.toml", "lesson")


def run_all(page):
    """Press Run All, wait for its end, and return the errors that the cells show."""
    last_count = """() => Math.max(0, ...Array.from(
        window.jupyterapp.shell.currentWidget.model.cells, (cell) => cell.executionCount ?? 0))"""
    before = page.evaluate(last_count)
    browser.run_all(page)
    page.wait_for_function(f"({last_count})() > {before}", polling=200, timeout=180_000)
    browser.wait_until_idle(page)
    return page.evaluate("""() => Array.from(window.jupyterapp.shell.currentWidget.model.cells)
        .flatMap((cell) => cell.outputs?.toJSON() ?? [])
        .filter((output) => output.output_type === "error")
        .map((output) => output.traceback.join("\\n"))""")


def expect_a_finished_notebook(page):
    """The form shows its photos, the dashboard the run, and each panel its controls."""
    form = page.locator(".nbtrain-form")
    expect(form.locator("img:visible").nth(5)).to_be_attached()
    expect(form).not_to_contain_text("undefined")
    expect(page.locator(".nbtrain-dashboard")).to_contain_text("Finished at step 3 of 3")
    expect(page.locator(".nbtrain-samplepanel").get_by_role("button", name="Draw")).to_be_visible()
    expect(page.get_by_role("button", name="Download", exact=True)).to_be_visible()
    expect(page.locator(".nbtrain-pushpanel").get_by_role("button", name="Push", exact=True)).to_be_visible()
    expect(page.get_by_text("Error displaying widget").locator("visible=true")).to_have_count(0)


def test_every_tutorial_is_run_here():
    assert {*FULL_SIZE, *PRACTICE} == TUTORIALS.keys()


@pytest.mark.parametrize(("source", "front_end"), [("committed", "colab"), ("written", "lab")])
@pytest.mark.parametrize("name", PRACTICE)
def test_a_practice_notebook_runs_straight_through_and_pushes_only_when_asked(
    name, source, front_end, visit, hub, monkeypatch
):
    settings = FEW_STEPS
    if source == "committed":
        machine = Machine("colab", Path.cwd(), monkeypatch)
        path = committed(name, settings)
    else:
        machine = Machine("colab", Path.cwd(), monkeypatch, bare=sys.executable)
        path = written(name, settings)
    machine.account.set(secrets={"HF_TOKEN": WRITE_TOKEN})

    with visit(path, machine, front_end) as page:
        assert run_all(page) == []
        expect_a_finished_notebook(page)
        installs = page.locator(".jp-OutputArea", has_text="Installing nbtrain")
        expect(installs).to_have_count(int(source == "written"))
        if name == "quickstart":
            expect(page.locator(".jp-OutputArea", has_text="needs no class images")).to_have_count(1)
            expect(page.locator(".jp-OutputArea", has_text="a photo of sks ball in the snow").first).to_be_attached()

        assert hub.repos == {}
        pusher = page.locator(".nbtrain-pushpanel")
        pusher.locator("input[type=text]").fill("me/toy")
        pusher.get_by_role("button", name="Push", exact=True).click()
        expect(pusher).to_contain_text("Pushed to the private repo")
    assert [(repo, len(stored.commits)) for repo, stored in hub.repos.items()] == [("me/toy", 1)]


@pytest.mark.parametrize(("source", "front_end"), [("committed", "lab"), ("written", "colab")])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_full_size_notebook_waits_for_photos_and_then_runs_with_a_small_private_model(
    name, source, front_end, visit, models, hub, monkeypatch
):
    project, family, host = FULL_SIZE[name]
    hub.publish("maker/small", models[family], private=True)
    settings = FEW_STEPS | {"model": "maker/small"}
    captions = {}
    has_a_class = name not in ("sdxl_character", "captioned_dataset")
    if has_a_class:
        settings |= {"prompt": "a photo of zwx ball", "class_prompt": "a photo of ball", "num_class_images": 2}
    if name == "sdxl_character":
        hub.publish("maker/tagger", tagger(Path.cwd()))
        settings["caption_model"] = "maker/tagger"
        captions = {"beach.txt": "ball, my own tag"}
    if name == "captioned_dataset":
        captions = {f"{scene}.txt": f"a ball, {scene}" for scene in PHOTO_SCENES}
    if source == "committed":
        machine = Machine(host, Path.cwd(), monkeypatch)
        path = committed(name, settings)
    else:
        machine = Machine("colab", Path.cwd(), monkeypatch, bare=sys.executable)
        path = written(name, settings)
        project = "lesson"
    machine.account.set(secrets={"HF_TOKEN": READ_TOKEN})

    with visit(path, machine, front_end) as page:
        assert run_all(page) == ["Add your photos in the form above, then run all cells again."]
        expect(page.locator(".nbtrain-form")).to_be_visible()
        write_files(nbtrain.practice_job(machine.projects / project).images, captions)
        assert run_all(page) == []
        expect_a_finished_notebook(page)
        assert READ_TOKEN not in page.content()

    run = nbtrain.Run(machine.projects / project / "run")
    assert (run.step, run.job.method == "full") == (3, "full" in name)
    assert len(list(run.path.glob("class-images/*/*.png"))) == 2 * has_a_class
    assert machine.account.requests.count("flush") == 2 * (machine.host == "colab")
    assert not any(repo.startswith("me/") for repo in hub.repos)
    if name == "sdxl_character":
        tags = run.record.tags
        assert (tags["zwx"], tags["my own tag"], tags["solo"]) == (6, 1, 5)


def test_from_a_folder_with_bad_photos_to_the_civitai_folder(visit, dino, monkeypatch):
    settings = FEW_STEPS | {"model": "practice", "prompt": "a photo of sks cat"}
    machine = Machine("colab", Path.cwd(), monkeypatch)
    photos = write_files("mine", scenes.good_and_bad())
    with visit(committed("sd15_lora", settings), machine, "lab") as page:
        assert run_all(page) == ["Add your photos in the form above, then run all cells again."]
        form = page.locator(".nbtrain-form")
        form.locator("input[type=file]").first.set_input_files(sorted(photos.iterdir()))
        form.get_by_role("button", name="Audit the photos").click()
        expect(form).to_contain_text(f"The audit flags {len(scenes.BAD)}")
        expect(form.locator(".tile")).to_have_count(len(scenes.BAD))
        expect(form.get_by_label("Show", exact=True)).to_have_value("audit")
        expect(form.locator(".tile", has_text="0 copy.png")).to_contain_text("0.png")
        browser.photograph(page, "audit", form)
        for name in scenes.BAD:
            form.get_by_role("button", name=f"Remove {name}").click()
        expect(form).to_contain_text("No photo matches")
        assert run_all(page) == []

        judge = page.locator(".nbtrain-checkpointpanel")
        judge.get_by_role("button", name="Score and recommend").click()
        expect(judge).to_contain_text("Verdict: learned nothing")
        expect(judge.get_by_role("button", name="Train on to step 400")).to_be_visible()
        browser.photograph(page, "verdict", judge)

        sampler = page.locator(".nbtrain-samplepanel")
        sampler.get_by_role("button", name="Sampler, second pass").click()
        sampler.locator("select").filter(has_text="Euler a").select_option(label="Euler a")
        prompt = sampler.locator("input[type=text]").first
        prompt.fill("sks cat, (smiling:1.2)")
        prompt.press("Enter")
        expect(sampler.locator("img")).to_have_count(4)
        browser.photograph(page, "sampling", sampler)

        publisher = page.locator(".nbtrain-civitaipanel")
        publisher.locator("input[type=text]").first.fill("My cat")
        publisher.get_by_role("button", name="Export for Civitai").click()
        expect(publisher).to_contain_text("My_cat-3.safetensors")
        browser.photograph(page, "civitai", publisher)
        storage = page.locator(".nbtrain-storagepanel")
        storage.get_by_role("button", name="Show disk use").click()
        expect(storage).to_contain_text("can be freed")
        browser.photograph(page, "storage", storage)

    run = nbtrain.Run(machine.projects / "my-subject/run")
    assert sorted(run.record.photos) == scenes.GOOD
    assert len(list(run.path.parent.glob("photos/*"))) == len(scenes.GOOD) + len(scenes.BAD)
    texts = [Image.open(file).info["parameters"] for file in run.path.glob("civitai/My_cat-3/*.png")]
    assert sum("(smiling:1.2) <lora:My_cat-3:1>" in text and "Sampler: Euler a" in text for text in texts) == 4
    assert any(line.startswith("download My_cat-3.zip") for line in machine.account.requests)

"""The photo manager at a person's pace, without waiting for the kernel. These run on ipywidgets 7 and 8."""

import os
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbtrain_widgets import JobForm
from PIL import Image
from playwright.sync_api import expect
from support.browser import opened, photograph, run_all, wait_until_idle
from support.captioners import tagger
from support.drive import contents
from support.helpers import encoded, noise_png, wait_for, write_files

import nbtrain

pytestmark = pytest.mark.slow
PHOTOS = Path("project/photos")
LARGE_MB = int(os.environ.get("NBTRAIN_UPLOAD_MB", 14))
FORM = "from nbtrain_widgets import JobForm\nform = JobForm('project', model='practice', category='ball')\nform"
DROP = """(zone, bytes) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
    zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def write_notebook(*sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "form.ipynb")


@pytest.fixture(autouse=True)
def notebook():
    write_notebook(FORM, "import time; time.sleep(4)")


def phone_photo(seed):
    noise = np.random.default_rng(seed).integers(0, 255, (1400, 1800, 3), dtype=np.uint8)
    return encoded(Image.fromarray(noise // 2 + np.uint8(20 * seed)), "JPEG", quality=96)


def choose(page, files):
    shutil.rmtree("camera", ignore_errors=True)
    with page.expect_file_chooser() as chooser:
        page.locator(".nbtrain-form").get_by_role("button", name="Upload").locator("visible=true").click()
    chooser.value.set_files(sorted(write_files("camera", files).iterdir()))


def saved():
    return nbtrain.Job.load("project/job.toml")


def test_nothing_that_is_given_to_the_grid_is_lost():
    write_files(PHOTOS, {f"p{index}.png": noise_png(index) for index in range(8)} | {"broken.png": b"\x89PNG cut"})
    files = {f"IMG_{seed}.jpg": phone_photo(seed) for seed in range(5)} | {"film.mov": os.urandom(LARGE_MB * 10**6)}
    with opened("form.ipynb") as page:
        grid = page.locator(".nbtrain-photos")
        run_all(page)
        # The second cell keeps the kernel busy.
        grid.get_by_label("Caption of p0.png").fill("sks first")
        grid.get_by_label("Caption of p1.png").click()
        page.keyboard.press("Control+A")
        page.keyboard.type("sks second, $1 <b>", delay=30)
        expect(grid.locator(".faulty")).to_contain_text("broken.png")
        choose(page, files)
        grid.locator(".zone").evaluate(DROP, list(noise_png(99)))
        expect(grid).to_contain_text("15 photos")
        assert contents(PHOTOS).items() >= (files | {"dropped.png": noise_png(99)}).items()

        grid.get_by_label("Remove broken.png").click()
        grid.get_by_label("Remove IMG_0.jpg").press("Enter")
        expect(grid).to_contain_text("2 removed")
        grid.get_by_role("button", name="Undo").click()
        grid.get_by_role("button", name="Next").click()
        grid.get_by_label("Caption of p7.png").fill("sks third")
        grid.get_by_role("button", name="Previous").click()
        grid.get_by_label("Find in captions").fill("first")
        grid.get_by_label("Replace with").fill("1st")
        grid.get_by_role("button", name="Replace all").click()
        expect(grid.get_by_label("Caption of p0.png")).to_have_value("sks 1st")
        photograph(page, "photos", page.locator(".nbtrain-form"))
        grid.get_by_label("Search").fill("third")
        expect(grid.locator(".tile")).to_have_count(1)

        page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        (PHOTOS / "p2.png").unlink()
        wait_until_idle(page)
        run_all(page)
        expect(grid).to_contain_text("13 photos")
        expect(grid.get_by_label("Caption of p1.png")).to_have_value("sks second, $1 <b>")
    assert saved().captions == {"p0.png": "sks 1st", "p1.png": "sks second, $1 <b>", "p7.png": "sks third"}
    assert (saved().excluded, (PHOTOS / "broken.png").exists()) == (("broken.png",), True)


def test_the_grids_buttons_caption_and_crop():
    pytest.importorskip("onnxruntime")
    mask = Image.new("L", (256, 256))
    mask.paste(255, (20, 20, 70, 70))
    write_files(PHOTOS, {"a.png": noise_png(0, (256, 256)), "a-masklabel.png": encoded(mask), "b.png": noise_png(1)})
    JobForm("project", caption_model=tagger("."))
    with opened("form.ipynb") as page:
        grid = page.locator(".nbtrain-photos")
        run_all(page)
        grid.get_by_role("button", name="Crop to the subject").click()
        grid.get_by_role("button", name="Caption 2 photos").dblclick()
        expect(grid).to_contain_text("A model wrote 2 captions")
        expect(grid.get_by_label("Caption of b.png")).to_have_value(re.compile("^sks ball, .*solo"))
        expect(grid.get_by_text("Written by tagger")).to_have_count(2)
        expect(grid.get_by_role("button", name=re.compile("Caption 2|Crop"))).to_have_count(0)
    assert (saved().crop_to_subject, saved().captions) == (True, {})


def stroke(page, canvas, start, end):
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    first, last = ((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end))
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last, steps=4)
    page.mouse.up()


def painted_at(*points):
    """Return whether each point counts in the one painted mask, or None if there is none."""
    for file in Path("project/painted-masks").glob("*.png"):
        if not file.stat().st_size:
            return "dropped"
        mask = Image.open(file)
        return [mask.getpixel((int(x * mask.width), int(y * mask.height))) > 127 for x, y in points]
    return None


@pytest.mark.parametrize("front_end", ["lab", "colab"])
def test_large_uploads_keys_and_masks_work_on_each_front_end(front_end):
    if front_end == "colab" and "NBTRAIN_LAB_PYTHON" in os.environ:
        pytest.skip("the stand-in for Colab's widget manager needs JupyterLab 4")
    files = {f"{number}.png": noise_png(number, (96, 64)) for number in range(30)}
    files["film.mov"] = os.urandom(LARGE_MB * 10**6)
    with opened("form.ipynb", throttle=4, colab_manager=front_end == "colab") as page:
        grid, errors = page.locator(".nbtrain-photos"), []
        page.on("pageerror", lambda error: errors.append(error))
        run_all(page)
        choose(page, files)
        expect(grid).to_contain_text("30 photos")
        assert contents(PHOTOS) == files
        expect(page.locator('.nbtrain-form [title="null"]')).to_have_count(0)

        grid.get_by_label("Caption of 0.png").click()
        page.keyboard.press("Control+A")
        page.keyboard.type("sks ball, one\ntwo")
        grid.get_by_label("Page").fill("3")
        grid.get_by_label("Page").press("Enter")
        expect(grid.get_by_label("Caption of 29.png")).to_be_visible()
        assert saved().captions == {"0.png": "sks ball, one\ntwo"}

        grid.get_by_label("Open 29.png").click()
        canvas, points = grid.get_by_label("Mask", exact=True), ((0.3, 0.5), (0.7, 0.5), (0.5, 0.1))
        expect(grid.locator(".crop")).to_be_visible()
        stroke(page, canvas, (0.2, 0.5), (0.8, 0.5))
        wait_for(lambda: painted_at(*points) == [True, True, False])
        grid.get_by_role("button", name="Erase").click()
        stroke(page, canvas, (0.7, 0.3), (0.7, 0.7))
        wait_for(lambda: painted_at(*points) == [True, False, False])
        photograph(page, f"mask-{front_end}", grid)
        grid.get_by_role("button", name="Drop the mask").click()
        wait_for(lambda: painted_at() == "dropped")
        grid.get_by_role("button", name="Reset").click()
        wait_for(lambda: painted_at() is None)
        grid.get_by_role("button", name="Close").click()
        expect(canvas).to_be_hidden()
        assert errors == []


def test_the_grid_fills_in_by_itself_and_buttons_show_at_once_that_they_wait():
    write_files(PHOTOS, {f"{number}.png": noise_png(number) for number in range(30)})
    hurried = "import nbtrain_widgets.job_form.form\nnbtrain_widgets.job_form.form.READING_SECONDS = 0\n"
    waiting = "import os, time\nopen('waiting', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.1)"
    write_notebook(hurried + FORM, waiting)
    # On Colab's kernel, a widget's requests wait for the running cell.
    with opened("form.ipynb", colab_manager="NBTRAIN_LAB_PYTHON" not in os.environ) as page:
        grid, fold = page.locator(".nbtrain-photos"), page.get_by_role("button", name="Queue variations")
        run_all(page)
        wait_for(Path("waiting").exists)
        expect(grid.locator(".tile img[src]")).to_have_count(12)
        fold.click()
        grid.get_by_label("Remove 0.png").click()
        expect(grid).to_contain_text("18 are still being read")
        expect(page.locator(".nbtrain-form button[aria-busy]")).to_have_count(2)
        expect(grid).to_contain_text("Waiting for the kernel")
        Path("go").touch()
        expect(grid).to_contain_text("29 photos, as the model will see them; 1 removed.")
        expect(page.locator(".nbtrain-outlook")).to_contain_text("Train starts attempt 1")
        expect(page.locator(".nbtrain-form button[aria-busy]")).to_have_count(0)

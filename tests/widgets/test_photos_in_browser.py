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


@pytest.fixture(autouse=True)
def notebook():
    cells = [nbformat.v4.new_code_cell(source) for source in (FORM, "import time; time.sleep(4)")]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "form.ipynb")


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
        expect(page.locator(".nbtrain-plain")).to_be_hidden()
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


def test_plain_widgets_take_over_where_anywidget_does_not_load():
    with opened("form.ipynb", without_anywidget=True) as page:
        grid = page.locator(".nbtrain-plain")
        run_all(page)
        expect(grid).to_contain_text(str(PHOTOS.absolute()))
        choose(page, {"a.png": noise_png(1), "b.png": noise_png(2)})
        for index, text in enumerate(["sks first", "sks second"]):
            grid.locator("textarea").nth(index).click()
            page.keyboard.press("Control+A")
            page.keyboard.type(text, delay=30)
        page.keyboard.press("Tab")
        wait_for(lambda: saved().captions == {"a.png": "sks first", "b.png": "sks second"}, 30)
        photograph(page, "plain", page.locator(".nbtrain-form"))
        expect(page.locator(".nbtrain-rich")).to_be_hidden()

"""A hurried user meets the form's questions, in Chromium against a real JupyterLab."""

import nbformat
import pytest
from playwright.sync_api import expect
from support.browser import opened, photograph, run_all, type_into, wait_until_idle
from support.helpers import noise_png, write_files

import nbtrain

pytestmark = pytest.mark.slow
FORM = "from nbtrain_widgets import JobForm\nform = JobForm('project', prompt='a photo of my fluffy Bruno')\nform"
FOLDERS = ("1_beach/before", "1_beach/after", "12_june/before", "12_june/after")


def test_each_question_is_answered_with_a_click():
    write_files("project/photos", {f"{name}/a.png": noise_png(seed, (512, 512)) for seed, name in enumerate(FOLDERS)})
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    cells = list(map(nbformat.v4.new_code_cell, (FORM, "job = form.ready_job()")))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "form.ipynb")
    with opened("form.ipynb") as page:
        form, answers = page.locator(".nbtrain-form"), page.locator(".nbtrain-answers")
        run_all(page)
        expect(answers.get_by_role("button")).to_have_count(4)
        expect(form.locator(".nbtrain-photos")).to_contain_text("4 photos")
        wait_until_idle(page)
        photograph(page, "questions", page.locator(".jp-WindowedPanel-viewport"))
        for label, left in (("only names", 2), ("just photos", 3), ("Bruno", 0)):
            answers.get_by_role("button", name=label).click()
            expect(answers.get_by_role("button")).to_have_count(left)
        expect(page.locator(".nbtrain-name input")).to_have_value("Bruno")
        page.locator(".nbtrain-recipe-switch").get_by_role("button", name="fast").click()
        expect(page.locator(".nbtrain-memory")).to_contain_text("290 steps")
        photograph(page, "answered", form)
        job = nbtrain.Job.load("project/job.toml")
        assert (job.trigger, job.kohya_folders, job.sources, job.recipe) == ("Bruno", False, "off", "fast")

        type_into(page, "model", "sd51")
        expect(page.locator(".nbtrain-model")).to_contain_text("sd15")
        photograph(page, "wrong-field", form)

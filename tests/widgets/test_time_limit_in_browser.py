"""A user with a long job chooses a time limit, in Chromium against a real JupyterLab."""

import nbformat
import pytest
from playwright.sync_api import expect
from support.browser import opened, photograph, run_all

import nbtrain

pytestmark = pytest.mark.slow
FORM = "from nbtrain_widgets import JobForm\nJobForm('project', model='krea2', category='ball')"


def test_a_job_that_outlasts_a_visit_gets_a_limit_and_then_a_model_for_it():
    nbtrain.practice_job("project")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(FORM)], metadata=kernel), "form.ipynb")
    with opened("form.ipynb") as page:
        limit = page.locator(".nbtrain-time-limit")
        run_all(page)
        expect(limit).to_contain_text("one visit")
        limit.locator("select").select_option(label="10 minutes")
        expect(page.locator(".nbtrain-memory")).to_contain_text("too short")
        expect(limit).not_to_contain_text("one visit")
        photograph(page, "time-limit", page.locator(".nbtrain-form"))
        limit.get_by_role("button").click()
        expect(page.locator(".nbtrain-model input")).to_have_value("sd15")
        expect(limit.get_by_role("button")).to_be_hidden()
    assert nbtrain.Job.load("project/job.toml").minutes == 10

"""Paste a recipe, train several jobs and compare them, in Chromium against a real JupyterLab."""

from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect
from support.browser import opened, photograph, run_all, wait_until_idle

import nbtrain

pytestmark = pytest.mark.slow
KEY = "0123456789abcdef" * 2
CELLS = [
    "import nbtrain\nfrom nbtrain_widgets import Dashboard, JobForm\nform = JobForm('project', model='practice')\nform",
    "job = form.ready_job()\n"
    "jobs = [job.replace(rank=2, output='sweep/small'), job.replace(output='sweep/large')]\n"
    "runs = nbtrain.train_all(jobs, Dashboard())\nruns",
    "nbtrain.compare(runs, score=False)",
]
RECIPE = f"""export WANDB_API_KEY={KEY}
!accelerate launch train_dreambooth_lora.py \\
  --pretrained_model_name_or_path=practice --instance_data_dir=/content/dog --output_dir=/content/out \\
  --instance_prompt="a photo of <b id='injected'>zwx</b> ball" --resolution=64 --train_batch_size=1 \\
  --rank=16 --max_train_steps=6 --use_8bit_adam --center_crop"""


def test_from_a_pasted_command_to_a_comparison():
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    cells = list(map(nbformat.v4.new_code_cell, CELLS))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "sweep.ipynb")
    with opened("sweep.ipynb") as page:
        run_all(page)
        page.get_by_role("button", name="Import a recipe").click()
        Path(nbtrain.practice_job("camera").images).rename("project/photos")
        box = page.locator(".nbtrain-paste")
        box.locator("textarea").fill(RECIPE)
        box.get_by_role("button", name="Import").click()
        expect(box).to_contain_text("rank = 16")
        expect(page.locator(".nbtrain-photos").get_by_text("6 photos, as the model will see them")).to_be_visible()
        assert KEY not in box.locator("textarea").input_value()
        photograph(page, "paste", page.locator(".nbtrain-form"))

        run_all(page)
        expect(page.locator(".nbtrain-queue")).to_contain_text("Queue: 2 of 2 finished")
        expect(page.locator(".nbtrain-dashboard")).to_contain_text(
            ["small: Finished at step 6", "large: Finished at step 6"]
        )
        expect(page.get_by_alt_text("the runs side by side")).to_be_visible()
        expect(page.locator("#injected")).to_have_count(0)
        wait_until_idle(page)
        photograph(page, "queue", page.locator(".jp-Cell").nth(1))
        photograph(page, "comparison", page.locator(".jp-Cell").nth(2))

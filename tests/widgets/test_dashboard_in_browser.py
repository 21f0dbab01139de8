"""The dashboard after its kernel has gone, in Chromium against a real JupyterLab."""

from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect
from support.browser import do, opened, run_all
from support.helpers import wait_for

pytestmark = pytest.mark.slow
KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
CELL = """
import time
from nbtrain import events
from nbtrain_widgets import Dashboard
board = Dashboard()
for step in range(1, 9000):
    board(events.Step(step, 9000, 0.1, 1e-4, 0.2))
    time.sleep(0.2)
"""


@pytest.mark.parametrize("ending", ["reload", "restart"])
def test_it_says_training_only_while_it_gets_news(ending):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=KERNEL), "a.ipynb")
    with opened("a.ipynb") as page:
        board = page.locator(".nbtrain-dashboard")
        run_all(page)
        expect(board).to_contain_text("Training: ")
        if ending == "reload":
            do(page, "docmanager:save")
            wait_for(lambda: "nbtrain-dashboard" in Path("a.ipynb").read_text())
            page.on("dialog", lambda dialog: dialog.accept())
            page.reload()
        else:
            page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(board).to_contain_text("Last seen at step")
        expect(board).not_to_contain_text("Training")

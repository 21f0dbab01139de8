"""The push panel, in Chromium against a real JupyterLab."""

import nbformat
import pytest
from playwright.sync_api import expect
from support.browser import opened, photograph, run_all
from support.helpers import Log, train
from support.hub_server import Repo

pytestmark = pytest.mark.slow
CELL = "import nbtrain\nfrom nbtrain_widgets import PushPanel\nPushPanel(nbtrain.Run('run'))"
KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}


def test_an_untick_outlasts_the_panel_and_a_readme_is_replaced_only_when_told(job, inline, hub):
    _, kept = train(job, Log(at_step=2)).sample(job.prompt, 2, on_event=Log()).paths
    repo = hub.repos["me/ball"] = Repo(private=True, commits=[{"README.md": b"mine"}])
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=KERNEL), "push.ipynb")
    with opened("push.ipynb") as page:
        panel = page.locator(".nbtrain-pushpanel")
        ticks = panel.get_by_label("in the gallery")

        def preview_in_a_new_panel():
            run_all(page)
            expect(ticks).to_have_count(0)
            panel.locator("input[type=text]").fill("me/ball")
            panel.get_by_role("button", name="Show what would go").click()
            expect(ticks).to_have_count(2)

        preview_in_a_new_panel()
        expect(panel).to_contain_text("images/1.png")
        ticks.first.uncheck()
        expect(panel).not_to_contain_text("images/1.png")
        preview_in_a_new_panel()
        expect(ticks.first).not_to_be_checked()
        photograph(page, "push-refused", panel)
        panel.get_by_label("overwrite").check()
        panel.get_by_role("button", name="Push", exact=True).click()
        expect(panel).to_contain_text("Pushed to the private repo")
    assert [content for name, content in repo.files.items() if name.endswith(".png")] == [kept.read_bytes()]

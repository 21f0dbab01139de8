"""The stand-in for Colab's custom widget manager has the faults that are known of the real one."""

from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect
from support.browser import opened, run_all, wait_until_idle

METADATA = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
CELL = """
import ipywidgets as widgets
text, upload, answer = widgets.Text(description="Word"), widgets.FileUpload(), widgets.HTML()
text.observe(lambda _: setattr(answer, "value", f"{widgets.__version__} got {text.value}, {upload.value}"), "value")
widgets.VBox([text, upload, answer])
"""


@pytest.mark.slow
def test_text_reaches_a_kernel_with_ipywidgets_7_and_a_file_upload_does_not():
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=METADATA), "a.ipynb")
    Path("a.txt").write_text("content")
    with opened("a.ipynb", throttle=3, colab_manager=True) as page:
        run_all(page)
        with page.expect_file_chooser() as chooser:
            page.locator(".widget-upload").click()
        chooser.value.set_files("a.txt")
        expect(page.locator(".widget-upload")).to_have_text("Upload (1)")
        wait_until_idle(page)
        page.get_by_label("Word").fill("hello")
        expect(page.locator(".widget-html-content")).to_have_text("7.7.1 got hello, {}")
        expect(page.locator(".widget-upload")).to_have_attribute("title", "null")

"""An edit, from a zip of pairs to an uploaded source, in Chromium against a real JupyterLab."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import opened, photograph, run_all, type_into, wait_until_idle
from support.helpers import encoded, write_files

import nbtrain
from nbtrain.practice import pairs

pytestmark = pytest.mark.slow
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "pairs.ipynb"


def test_from_a_zip_of_pairs_to_an_edited_upload():
    own = NOTEBOOK.read_text().replace("**practice.given()", "model='practice', steps=4, batch_size=2")
    Path(NOTEBOOK.name).write_text(own.replace("practice = nbtrain.practice_pairs(project)", ""))
    sides = {"control": pairs.by_day, "target": pairs.by_night}
    files = {f"{side}/{number}.png": encoded(draw(number)) for side, draw in sides.items() for number in range(10)}
    archive = shutil.make_archive("my pairs", "zip", write_files("made", files))
    write_files(".", {"phone.heic": encoded(pairs.by_day(99).resize((1200, 900)), "HEIF")})
    with opened(NOTEBOOK.name) as page:
        run_all(page)
        page.locator(".nbtrain-kind select").select_option(label="An edit, from before and after pictures")
        type_into(page, "pair-prompt", "make it night")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Upload").last.click()
        chooser.value.set_files(archive)
        expect(page.locator(".nbtrain-photos").get_by_text("10 pairs, as the model will see them")).to_be_visible()
        expect(page.locator(".nbtrain-memory")).to_contain_text("It fits on the CPU")
        photograph(page, "pairs-form", page.locator(".nbtrain-form"))

        run_all(page)
        sampler = page.locator(".nbtrain-samplepanel")
        expect(sampler).to_be_visible()
        sampler.get_by_role("button", name="Draw").click()
        expect(sampler).to_contain_text("Upload the picture to start from")
        with page.expect_file_chooser() as chooser:
            sampler.get_by_role("button", name="Upload a source").click()
        chooser.value.set_files("phone.heic")
        expect(sampler).to_contain_text("1200x900")
        sampler.get_by_role("button", name="Draw").click()
        expect(sampler.locator("figure img")).to_have_count(5)
        wait_until_idle(page)
        expect(page.get_by_text("step 4: source, result, truth")).to_be_visible()
        photograph(page, "pairs-results", page.locator(".jp-WindowedPanel-viewport"))
    assert nbtrain.Run("pairs/run").job.prompt == "make it night"

"""A person's whole path, in Chromium against a real JupyterLab."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import opened, photograph, run_all, type_into, wait_until_idle

import nbtrain

pytestmark = pytest.mark.slow
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "sd15_lora.ipynb"
MARKUP = "sks ball <b id='injected'>bold</b>"


@pytest.fixture
def page(hub):
    shutil.copy(NOTEBOOK, ".")
    with opened(NOTEBOOK.name) as page:
        yield page


def test_from_photos_to_a_pushed_lora(page, hub):
    def cell_with(selector):
        return page.locator(".jp-OutputArea", has=page.locator(selector))

    run_all(page)
    expect(page.locator(".jp-OutputArea", has_text="Add your photos in the form above")).to_have_text(
        re.compile(r"^Add your photos[^\n]*again.\s*$")
    )

    expect(page.locator(".nbtrain-name")).to_be_in_viewport()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload").last.click()
    chooser.value.set_files(sorted(Path(nbtrain.practice_job("camera").images).iterdir()))
    expect(page.locator(".nbtrain-photos").get_by_text("6 photos, as the model will see them")).to_be_visible()
    type_into(page, "category", "ball")
    memory = page.locator(".nbtrain-memory")
    for recipe, steps in (("classic", 800), ("fast", 310)):
        page.locator(".nbtrain-recipe-switch").get_by_role("button", name=recipe).click()
        expect(memory).to_contain_text(f"{steps} steps")
    expect(memory).to_contain_text("It fits on the T4")
    photograph(page, "form", page.locator(".nbtrain-form"))
    needs = re.search(r"It needs \S+", memory.inner_text())[0]
    type_into(page, "model", "sdxl")
    expect(memory).not_to_contain_text(needs)
    type_into(page, "model", "practice")
    expect(memory).to_contain_text("It fits on the CPU")
    page.get_by_role("button", name="Training").click()
    page.locator(".nbtrain-train_text_encoder select").select_option(label="true")
    type_into(page, "steps", "9000")  # so that it cannot finish before the stop
    page.get_by_role("button", name="Training").click()
    caption = page.locator(".nbtrain-photos textarea").first
    caption.fill(MARKUP)
    caption.blur()
    page.get_by_role("button", name="Job file and Python").click()
    expect(page.get_by_text("job = nbtrain.Job(")).to_contain_text(MARKUP)
    expect(page.locator("#injected")).to_have_count(0)

    run_all(page)
    board, curve = page.locator(".nbtrain-dashboard"), page.get_by_alt_text("loss curve")
    expect(board).to_contain_text(re.compile(r"Training: [1-9]\d* of \d+, about"))
    expect(curve).not_to_have_attribute("src", curve.get_attribute("src"))
    expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=busy]")).to_be_attached()
    page.get_by_role("button", name="Interrupt the kernel").click()
    expect(board).to_contain_text("Stopped at step")
    wait_until_idle(page)
    expect(page.locator(".jp-OutputArea", has_text="The run is unfinished")).to_have_count(1)
    expect(page.locator(".nbtrain-samplepanel")).to_have_count(0)
    stopped_at = nbtrain.Run("my-subject/run").step
    page.get_by_role("button", name="Training").click()
    type_into(page, "steps", str(steps := stopped_at + 100))
    expect(memory).to_contain_text(f"{steps} steps")

    run_all(page)
    expect(board).to_contain_text(f"Continuing from step {stopped_at}")
    expect(board).to_contain_text("Finished at step")
    wait_until_idle(page)
    photograph(page, "dashboard", cell_with(".nbtrain-dashboard"))

    sampler = page.locator(".nbtrain-samplepanel")
    sampler.locator("input[type=text]").first.fill("a photo of sks ball on the moon")
    sampler.get_by_role("button", name="Draw").click()
    expect(sampler.locator("figure img")).to_have_count(4)
    photograph(page, "sampling", sampler)
    page.get_by_role("button", name="Download", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("link", name=re.compile(f"Save my-subject-{steps}")).click()
    assert Path(download.value.path()).read_bytes() == nbtrain.Run("my-subject/run").weights.read_bytes()

    chooser = page.locator(".nbtrain-checkpointpanel")
    chooser.get_by_role("button", name="Compare steps").click()
    expect(chooser.get_by_alt_text("checkpoints side by side")).to_be_visible()
    photograph(page, "checkpoints", chooser)

    pusher = page.locator(".nbtrain-pushpanel")
    assert hub.repos == {}
    pusher.locator("input[type=text]").fill("me/ball")
    pusher.get_by_role("button", name="Show what would go").click()
    pusher.get_by_label("in the gallery").first.uncheck()
    pusher.get_by_role("button", name="Push", exact=True).dblclick()
    expect(pusher).to_contain_text("Pushed to the private repo")
    wait_until_idle(page)
    [files] = hub.repos["me/ball"].commits
    assert "ball.safetensors" in files
    assert sum(name.startswith("images/") for name in files) == pusher.locator("figure").count() - 1
    photograph(page, "push", pusher)

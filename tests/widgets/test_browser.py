"""A person's whole path, in Chromium against a real JupyterLab.

NBTRAIN_SCREENSHOTS names a folder for pictures of it.
"""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from support.helpers import wait_for

import nbtrain

pytestmark = pytest.mark.slow
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "sd15_lora.ipynb"
MARKUP = "sks ball <b id='injected'>bold</b>"


@pytest.fixture
def lab(tmp_path, hub):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex(8)
    shutil.copy(NOTEBOOK, tmp_path)
    settings = tmp_path / ".jupyter/lab/user-settings/@jupyterlab"
    for name, content in {
        "notebook-extension/tracker": '{"windowingMode": "none"}',
        "apputils-extension/notification": '{"fetchNews": "false"}',
    }.items():
        (settings / name).parent.mkdir(parents=True)
        (settings / f"{name}.jupyterlab-settings").write_text(content)
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={token}",
        "--expose-app-in-browser",
    ]
    options += [
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        env=os.environ | {"JUPYTER_CONFIG_DIR": str(tmp_path / ".jupyter")},
    )

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listens)
        yield f"http://127.0.0.1:{port}/doc/tree/{NOTEBOOK.name}?token={token}"
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def page(lab):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium, or set CHROMIUM to its path"
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])
        page = browser.new_page(viewport={"width": 1100, "height": 1300})
        page.goto(lab)
        yield page
        if folder := os.environ.get("NBTRAIN_SCREENSHOTS"):
            page.screenshot(path=Path(folder, "last.png"))
        browser.close()


def do(page, command, **arguments):
    page.evaluate("([command, args]) => { window.jupyterapp.commands.execute(command, args); }", [command, arguments])


def run_all(page):
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


def wait_until_idle(page):
    expect(page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
    expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached()


def type_into(page, name, text):
    box = page.locator(f".nbtrain-{name} input[type=text]")
    box.fill(text)
    box.press("Enter")


def photograph(page, name, locator):
    if not (folder := os.environ.get("NBTRAIN_SCREENSHOTS")):
        return
    for theme, width in (("Dark", 800), ("Light", 1100)):
        do(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        page.set_viewport_size({"width": width, "height": 1300})
        page.wait_for_timeout(2500)
        locator.screenshot(path=Path(folder, f"{name}-{theme.lower()}.png"))


def test_from_photos_to_a_pushed_lora(page, hub):
    def cell_with(selector):
        return page.locator(".jp-OutputArea", has=page.locator(selector))

    expect(page.get_by_role("button", name=re.compile(r"Python 3.*\| Idle"))).to_be_visible()
    wait_until_idle(page)
    run_all(page)
    expect(page.locator(".jp-OutputArea", has_text="Add your photos in the form above")).to_have_text(
        re.compile(r"^Add your photos[^\n]*again.\s*$")
    )

    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload").last.click()
    chooser.value.set_files(sorted(Path(nbtrain.practice_job("camera").images).iterdir()))
    expect(page.get_by_text("6 photos, as the model will see them")).to_be_visible()
    type_into(page, "category", "ball")
    memory = page.locator(".nbtrain-memory")
    expect(memory).to_contain_text("800 steps")
    expect(memory).to_contain_text("It fits on the T4")
    photograph(page, "form", cell_with(".nbtrain-memory"))
    needs = re.search(r"It needs \S+", memory.inner_text())[0]
    type_into(page, "model", "sdxl")
    expect(memory).not_to_contain_text(needs)
    type_into(page, "model", "practice")
    expect(memory).to_contain_text("It fits on the CPU")
    page.get_by_role("button", name="Training").click()
    page.locator(".nbtrain-train_text_encoder select").select_option(label="true")
    page.get_by_role("button", name="Training").click()
    caption = cell_with(".nbtrain-memory").locator("textarea").first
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
        page.get_by_role("link", name=re.compile("Save run-")).click()
    assert Path(download.value.path()).read_bytes() == nbtrain.Run("my-subject/run").weights.read_bytes()

    chooser = page.locator(".nbtrain-checkpointpanel")
    chooser.get_by_role("button", name="Compare").click()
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

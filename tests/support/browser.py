"""Chromium against a real JupyterLab in the working directory.

NBTRAIN_SCREENSHOTS names a folder for pictures. NBTRAIN_LAB_PYTHON names another Python for the server alone, since
ipywidgets 7 needs JupyterLab 3.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from playwright.sync_api import expect, sync_playwright

from support.helpers import wait_for, write_files


@contextmanager
def lab(tmp_path, name, without_anywidget):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex(8)
    page = {"disabledExtensions": {"anywidget": without_anywidget}, "exposeAppInBrowser": "true"}
    start = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel = {"argv": start, "display_name": "Python 3", "language": "python"}
    files = {"labconfig/page_config.json": page, "kernels/python3/kernel.json": kernel}
    home = write_files(tmp_path / ".jupyter", {file: json.dumps(content) for file, content in files.items()})
    settings = tmp_path / ".jupyter/lab/user-settings/@jupyterlab"
    for plugin, content in {
        "notebook-extension/tracker": '{"windowingMode": "none"}',
        "apputils-extension/notification": '{"fetchNews": "false"}',
    }.items():
        (settings / plugin).parent.mkdir(parents=True)
        (settings / f"{plugin}.jupyterlab-settings").write_text(content)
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
        [os.environ.get("NBTRAIN_LAB_PYTHON", sys.executable), "-m", "jupyterlab", *options],
        env=os.environ | {"JUPYTER_CONFIG_DIR": str(home), "JUPYTER_PATH": str(home)},
    )

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listens)
        yield f"http://127.0.0.1:{port}/doc/tree/{name}?token={token}"
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def opened(notebook, without_anywidget=False):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium, or set CHROMIUM to its path"
    expect.set_options(timeout=int(os.environ.get("NBTRAIN_PATIENCE_MS", 180_000)))
    with lab(Path.cwd(), notebook, without_anywidget) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])
        page = browser.new_page(viewport={"width": 1100, "height": 1300})
        page.goto(url)
        try:
            expect(page.get_by_text(re.compile(r"Python 3.*\| Idle"))).to_be_visible()
            wait_until_idle(page)
            yield page
        finally:
            if folder := os.environ.get("NBTRAIN_SCREENSHOTS"):
                page.screenshot(path=Path(folder, "last.png"))
            browser.close()


def do(page, command, **arguments):
    page.evaluate("([command, args]) => { window.jupyterapp.commands.execute(command, args); }", [command, arguments])


def run_all(page):
    page.locator(".lm-MenuBar-itemLabel").get_by_text("Run", exact=True).click()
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
    height = max(1300, int(locator.bounding_box()["height"] * 1.4) + 300)
    for theme, width in (("Dark", 800), ("Light", 1100)):
        do(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        page.set_viewport_size({"width": width, "height": height})
        page.wait_for_timeout(2500)
        locator.screenshot(path=Path(folder, f"{name}-{theme.lower()}.png"))

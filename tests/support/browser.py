"""Chromium against a real JupyterLab in the working directory. It has no widget extension but ipywidgets' own.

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
from urllib.parse import quote, urlsplit

import psutil
import requests
from playwright.sync_api import expect, sync_playwright

from support import colab_manager as colab
from support.helpers import wait_for, write_files

KERNEL = {
    "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
    "display_name": "Python 3",
    "language": "python",
}


def home_of(root, colab_manager):
    """Return the folder of a server's settings. One of each kind can serve the same root."""
    return root / (".jupyter-colab" if colab_manager else ".jupyter")


@contextmanager
def lab(tmp_path, name, colab_manager=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex(8)
    disabled = {"anywidget": True, colab.LAB_EXTENSION: colab_manager}
    page = {"disabledExtensions": disabled, "exposeAppInBrowser": "true"}
    files = {"labconfig/page_config.json": page, "kernels/python3/kernel.json": KERNEL}
    home = write_files(home_of(tmp_path, colab_manager), {file: json.dumps(one) for file, one in files.items()})
    settings = home / "lab/user-settings/@jupyterlab"
    for plugin, content in {
        "notebook-extension/tracker": '{"windowingMode": "none"}',
        "apputils-extension/notification": '{"fetchNews": "false"}',
    }.items():
        (settings / plugin).parent.mkdir(parents=True, exist_ok=True)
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
        cwd=tmp_path,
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
def chromium():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install Chromium, or set CHROMIUM to its path"
    expect.set_options(timeout=int(os.environ.get("NBTRAIN_PATIENCE_MS", 180_000)))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--disable-gpu"])
        try:
            yield browser
        finally:
            browser.close()


class Server:
    """One JupyterLab that opens the notebooks under `root`, one after another."""

    def __init__(self, root, url, colab_manager):
        self.root = root
        self.url = urlsplit(url)
        self.colab_manager = colab_manager

    @contextmanager
    def opened(self, browser, notebook, throttle=1, kernel=KERNEL):
        """Yield a new page that shows the notebook, on a new kernel of the spec `kernel`."""
        if self.colab_manager:
            kernel = colab.with_colabs_packages(kernel)
        spec = kernel | {"display_name": KERNEL["display_name"]}
        write_files(home_of(self.root, self.colab_manager), {"kernels/python3/kernel.json": json.dumps(spec)})
        path = Path(notebook).absolute().relative_to(self.root).as_posix()
        page = browser.new_page(viewport={"width": 1100, "height": 1300})
        try:
            page.goto(self.url._replace(path=f"/doc/tree/{quote(path)}").geturl())
            expect(page.get_by_text(re.compile(r"Python 3.*\| Idle"))).to_be_visible()
            wait_until_idle(page)
            if self.colab_manager:
                colab.attach(page)
            slow_down(page, throttle)
            yield page
        finally:
            if folder := os.environ.get("NBTRAIN_SCREENSHOTS"):
                page.screenshot(path=Path(folder, "last.png"))
            page.context.close()

    def end_kernels(self):
        address = f"http://{self.url.netloc}/api/sessions"
        for session in requests.get(address, params=self.url.query, timeout=60).json():
            requests.delete(f"{address}/{session['id']}", params=self.url.query, timeout=60).raise_for_status()


@contextmanager
def served(root, colab_manager=False):
    with lab(root, "", colab_manager) as url:
        yield Server(root, url, colab_manager)


@contextmanager
def opened(notebook, throttle=3, colab_manager=False):
    """Yield a page that shows the notebook. Once JupyterLab has loaded, the page is `throttle` times slower.

    With `colab_manager`, the widgets are shown as `support.colab_manager` describes.
    """
    with (
        served(Path.cwd(), colab_manager) as server,
        chromium() as browser,
        server.opened(browser, notebook, throttle) as page,
    ):
        yield page


def slow_down(page, rate):
    page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": rate})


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

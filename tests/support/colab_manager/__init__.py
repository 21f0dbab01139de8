"""A stand-in for Colab with its custom widget manager on: an ipywidgets 8 front end over an ipywidgets 7.7.1 kernel.

Colab's own manager is in no registry. manager.js is built on the same releases of ipywidgets' packages, and host.js
puts it in the place of JupyterLab's. Both halves are installed at first use, into the system's temporary folder.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

LAB_EXTENSION = "@jupyter-widgets/jupyterlab-manager"
"""JupyterLab's own widget manager, which has to be disabled."""

_HOME = Path(__file__).parent
_SOURCES = ("package.json", "manager.js", "host.js")
_KERNEL_PACKAGES = (
    # Colab's versions.
    "ipywidgets==7.7.1",
    "ipykernel==6.17.1",
    "ipython==7.34.0",
    # What those need, and their successors do not.
    "backcall",
    "decorator",
    "ipython-genutils",
    "nest-asyncio",
    "pickleshare",
)


def attach(page):
    """Have the stand-in show the widgets of the page's notebook, until the page is reloaded or the kernel restarts."""
    sources = b"".join((_HOME / name).read_bytes() for name in _SOURCES)
    folder = _made_once(sources, _build_front_end)
    page.add_style_tag(path=folder / "bundle.css")
    page.evaluate((folder / "bundle.js").read_text())


def with_colabs_packages(kernel):
    """Return a kernel spec that finds Colab's ipywidgets, ipykernel and IPython before its own."""
    folder = _made_once(repr(_KERNEL_PACKAGES).encode(), _install_kernel_packages)
    environment = kernel.get("env", {})
    earlier = environment.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, [str(folder), earlier]))
    return kernel | {"env": environment | {"PYTHONPATH": path}}


def _made_once(recipe, make):
    folder = Path(tempfile.gettempdir(), f"nbtrain-colab-manager-{hashlib.sha256(recipe).hexdigest()[:12]}")
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / "complete").touch()
    return folder


def _build_front_end(folder):
    assert shutil.which("npm"), "install Node.js and npm"
    for name in _SOURCES:
        shutil.copy(_HOME / name, folder)
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)
    options = ["--bundle", "--outfile=bundle.js", "--define:global=window", "--log-level=error"]
    subprocess.run([folder / "node_modules/.bin/esbuild", "host.js", *options], cwd=folder, check=True)


def _install_kernel_packages(folder):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
    subprocess.run([*command, *_KERNEL_PACKAGES], check=True)

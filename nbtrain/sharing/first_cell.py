"""The code of a notebook's first cell, which installs nbtrain. It runs before nbtrain is there, so it is text."""

from __future__ import annotations

import base64
import json
import lzma

from nbtrain.sharing.wheel import Wheel

FOLDED = {"cellView": "form", "jupyter": {"source_hidden": True}, "_kg_hide-input": True}
"""For Colab, Jupyter and Kaggle."""

_PIP = '''
def pip_install(source: object) -> str | None:
    """Returns what went wrong, if anything."""
    print("Installing nbtrain...", flush=True)
    command = [sys.executable, "-m", "pip", "install", "-q", "--retries", "2", str(source), *EXTRAS]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
    importlib.invalidate_caches()
    if not done.returncode:
        return None
    print(said := done.stdout + done.stderr)
    if not re.search("(?i)ConnectionError|connection broken|not resolve|failed to connect", said):
        return "nbtrain could not be installed; pip's reasons are above."
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "Kaggle's Internet switch is off. Turn it on under Settings, with a verified phone, and run again."
    return "nbtrain could not be installed, since this machine seems to be offline. Check that, and run again."
'''
_SEARCH = '''
def find_in(*folders: Path) -> Path | None:
    """A copy of a wheel or checkout, since pip refuses names like "x (1).whl", and writes into a checkout."""
    copy = Path(tempfile.mkdtemp())
    for folder in folders:
        if wheels := sorted(folder.glob("nbtrain-*.whl"), key=os.path.getmtime):
            return shutil.copy(wheels[-1], copy / re.sub(r" ?\\(\\d+\\)", "", wheels[-1].name))
        if (folder / "widgets/nbtrain_widgets").is_dir():
            for name in ("nbtrain", "widgets", "notebooks"):
                shutil.copytree(folder / name, copy / name)
            for file in filter(Path.is_file, folder.iterdir()):
                shutil.copyfile(file, copy / file.name)
            return copy
    return None


def find_on_host() -> Path | None:
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        found = (find_in(*Path("/kaggle/input").glob("*/" * depth)) for depth in range(1, 5))
        return next(filter(None, found), None)
    if "google.colab" in sys.modules:
        with contextlib.suppress(Exception):  # declined
            importlib.import_module("google.colab.drive").mount("/content/drive")
    drive = Path("/content/drive/MyDrive")
    return find_in(drive / "nbtrain", drive, drive / "Colab Notebooks")


if not importlib.util.find_spec("nbtrain_widgets"):
    here = Path.cwd()
    source = find_in(here, here.parent, here / "nbtrain") or (f"git+{GIT_URL}" if GIT_URL else find_on_host())
    if not source:
        raise SystemExit(
            "Upload nbtrain's wheel beside this notebook, to your Google Drive or as a Kaggle input, or set GIT_URL"
            " above. Then run all cells again. A notebook from `nbtrain notebook` needs none of that."
        )
    if problem := pip_install(source):
        raise SystemExit(problem)
'''
_EXACT = '''
def is_installed() -> bool:
    """This very build, or an nbtrain that no such notebook installed: that one is left as it is."""
    if not importlib.util.find_spec("nbtrain_widgets"):
        return False
    found = importlib.metadata.distribution("nbtrain")
    origin = found.version + (found.read_text("direct_url.json") or "")
    return any(mark in origin for mark in MARKS) or not ("+" in found.version or "commit_id" in origin)


def sources() -> Iterator[object]:
    if GIT_URL:
        yield f"git+{GIT_URL}"
    if WHEEL:
        file = Path(tempfile.mkdtemp(), WHEEL)
        file.write_bytes(lzma.decompress(base64.b64decode(CONTENT)))
        yield file


if not is_installed():
    for source in sources():
        if not (problem := pip_install(source)):
            break
    if problem or "nbtrain" in sys.modules:
        raise SystemExit(problem or "Another nbtrain was in use here. Restart the kernel, and run all cells again.")
'''
_IMPORTS = """
import nbtrain
from nbtrain_widgets import CheckpointPanel, Dashboard, DownloadPanel, JobForm, PushPanel, SamplePanel"""


def searching(extras: list[str]) -> str:
    """For the tutorials as they are committed, which cannot know where nbtrain is."""
    head = f"""\
# @title Install nbtrain
# From a wheel or checkout beside this notebook, from this git URL, or from Google Drive or /kaggle/input.
GIT_URL = ""
EXTRAS = {json.dumps(extras)}

import contextlib, importlib.util, os, re, shutil, subprocess, sys, tempfile
from pathlib import Path
"""
    return "\n".join([head, _PIP, _SEARCH]) + _IMPORTS


def exact(git_url: str | None, wheel: Wheel | None, extras: list[str]) -> str:
    """`git_url` ends in @commit. With both, the wheel is for those who cannot reach the URL."""
    marks = [*([git_url.rpartition("@")[2]] if git_url else []), *([wheel.version] if wheel else [])]
    content = base64.encodebytes(lzma.compress(wheel.content)).decode() if wheel else ""
    head = f'''\
# @title Install nbtrain
import base64, importlib.metadata, importlib.util, lzma, os, re, subprocess, sys, tempfile
from collections.abc import Iterator
from pathlib import Path

GIT_URL = {json.dumps(git_url or "")}
WHEEL = {json.dumps(wheel.name if wheel else "")}
MARKS = {json.dumps(marks)}
EXTRAS = {json.dumps(extras)}
CONTENT = """{content}"""
'''
    return "\n".join([head, _PIP, _EXACT]) + _IMPORTS

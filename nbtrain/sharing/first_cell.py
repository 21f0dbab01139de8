"""The code of a notebook's first cells, which install nbtrain. It runs before nbtrain is there, so it is text."""

from __future__ import annotations

import base64
import importlib.metadata
import json
import lzma

from nbtrain.sharing.wheel import Wheel

FOLDED = {"cellView": "form", "jupyter": {"source_hidden": True}, "_kg_hide-input": True}
"""For Colab, Jupyter and Kaggle."""

PART_BYTES = 1_500_000
"""How much of a wheel one cell carries: 2 MB as text. A cell is one message, and Jupyter refuses any over 10 MiB."""

_PIP = '''
def pip_install(*sources: object, what: str = "nbtrain") -> str | None:
    """Returns what went wrong, if anything."""
    print(f"Installing {what}...", flush=True)
    command = [sys.executable, "-m", "pip", "install", "-q", "--retries", "2", *map(str, sources)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
    importlib.invalidate_caches()
    if not done.returncode:
        return None
    print(said := done.stdout + done.stderr)
    if not re.search("(?i)ConnectionError|connection broken|not resolve|failed to connect", said):
        return f"{what} could not be installed; pip's reasons are above."
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "Kaggle's Internet switch is off. Turn it on under Settings, with a verified phone, and run again."
    return f"{what} could not be installed, since this machine seems to be offline. Check that, and run again."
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
    if problem := pip_install(source, *EXTRAS):
        raise SystemExit(problem)
'''
_EXACT = '''
def installed(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def practice_files() -> list[importlib.metadata.PackagePath]:
    """Return the installed nbtrain's files of the practice model."""
    files = getattr(installed("nbtrain"), "files", None) or []
    return [file for file in files if file.as_posix().startswith(PRACTICE) and file.locate().is_file()]


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\\d+", version.partition("+")[0])[:3]]


def needs_installing() -> bool:
    """Only an nbtrain that came inside a notebook is ever replaced, and never by an earlier release."""
    if not importlib.util.find_spec("nbtrain_widgets"):
        return True
    version = getattr(installed("nbtrain"), "version", "")
    if "+shared" not in version or release(version) > release(VERSION):
        return False
    if NEEDS_PRACTICE_MODEL and not practice_files():
        return True
    return version.removesuffix(".practice") != VERSION.removesuffix(".practice")


def carried_wheel() -> Path:
    """Write the wheel that the cells above carry. If it lacks the practice model, it takes the installed one along."""
    parts = [globals().get(f"NBTRAIN_PART_{number}") for number in range(1, PARTS + 1)]
    if None in parts:
        raise SystemExit("The cells above this one carry nbtrain. Run all cells, from the top.")
    with zipfile.ZipFile(io.BytesIO(lzma.decompress(b"".join(map(base64.b64decode, parts))))) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    if not any(name.startswith(PRACTICE) for name in files):
        for file in practice_files():
            files[file.as_posix()] = file.read_binary()
            line = f"{file.as_posix()},{file.hash.mode}={file.hash.value},{file.size}\\n"
            files[f"nbtrain-{VERSION}.dist-info/RECORD"] += line.encode()
    wheel = Path(tempfile.mkdtemp(), f"nbtrain-{VERSION}-py3-none-any.whl")
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel


def sources() -> Iterator[object]:
    if GIT_URL:
        yield f"git+{GIT_URL}"
    if PARTS:
        yield carried_wheel()


if needs_installing():
    for source in sources():
        if not (problem := pip_install(source, *EXTRAS)):
            break
    if problem or "nbtrain" in sys.modules:
        raise SystemExit(problem or "Another nbtrain was in use here. Restart the kernel, and run all cells again.")
elif missing := [extra for extra in EXTRAS if not installed(extra.partition(">")[0])]:
    if problem := pip_install(*missing, what=", ".join(missing)):
        raise SystemExit(problem)
'''
_IMPORTS = """
import nbtrain
from nbtrain_widgets import Dashboard, JobForm
from nbtrain_widgets import CheckpointPanel, CivitaiPanel, DownloadPanel, PushPanel, SamplePanel, StoragePanel"""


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


def exact(git_url: str | None, wheel: Wheel | None, extras: list[str], needs_practice_model: bool) -> list[str]:
    """Return the cells that carry the wheel, and then the one that installs nbtrain.

    `git_url` ends in @commit. With both, the wheel is for those who cannot reach the URL.
    """
    parts = []
    version = importlib.metadata.version("nbtrain")
    if wheel:
        parts = _carrying(wheel)
        version = wheel.version
    head = f"""\
# @title Install nbtrain
import base64, importlib.metadata, importlib.util, io, lzma, os, re, subprocess, sys, tempfile, zipfile
from collections.abc import Iterator
from pathlib import Path

GIT_URL = {json.dumps(git_url or "")}
VERSION = {json.dumps(version)}
PARTS = {len(parts)}
EXTRAS = {json.dumps(extras)}
NEEDS_PRACTICE_MODEL = {needs_practice_model}
PRACTICE = "nbtrain/practice/model/"
"""
    return [*parts, "\n".join([head, _PIP, _EXACT]) + _IMPORTS]


def _carrying(wheel: Wheel) -> list[str]:
    """Return cells that hold the compressed wheel between them."""
    content = lzma.compress(wheel.content)
    starts = range(0, len(content), PART_BYTES)
    cells = []
    for number, start in enumerate(starts, 1):
        text = base64.encodebytes(content[start : start + PART_BYTES]).decode()
        title = f"# @title nbtrain's files, part {number} of {len(starts)}"
        cells.append(f'{title}\nNBTRAIN_PART_{number} = """\n{text}"""')
    return cells

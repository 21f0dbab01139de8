"""What a written notebook's first cells do to an nbtrain that is installed already."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.helpers import write_files

from nbtrain.core.files import files_under
from nbtrain.core.practice import practice_model
from nbtrain.sharing import first_cell, wheel
from nbtrain.sharing.wheel import Wheel

FROM_GIT = json.dumps({"url": "file:///clone", "vcs_info": {"vcs": "git", "commit_id": "a" * 40}})
MODEL_FILE = "nbtrain/practice/model/model_index.json"


def script_of(cells):
    """Return the cells as one program, without the imports that end them."""
    return "\n".join(cells).partition("\nimport nbtrain\n")[0]


@pytest.fixture
def pip_calls(monkeypatch, tmp_path):
    """Run a notebook's first cells over an installed nbtrain, and return what they ask pip for."""

    def run(installed, has_model, needs_model=False, extras=()):
        info = f"nbtrain-{installed}.dist-info"
        files = {f"{info}/METADATA": f"Name: nbtrain\nVersion: {installed}\n", f"{info}/direct_url.json": FROM_GIT}
        if has_model:
            files |= {MODEL_FILE: "{}", f"{info}/RECORD": f"{MODEL_FILE},sha256=a,2\n"}
        monkeypatch.syspath_prepend(write_files(tmp_path / "site", files))
        calls = []

        def call(command, **options):
            calls.append(command[command.index("2") + 1 :])
            return subprocess.CompletedProcess(command, 0)

        cells = first_cell.exact("file:///clone@b", Wheel("0.2.0+sharedb", b""), list(extras), needs_model)
        with monkeypatch.context() as patch:
            patch.setattr("subprocess.run", call)
            patch.delitem(sys.modules, "nbtrain")
            exec(script_of(cells), {})
        return calls

    return run


@pytest.mark.parametrize(
    ("installed", "has_model", "needs_model", "is_replaced"),
    [
        ("0.1.0", True, False, False),
        ("0.2.0", True, True, False),
        ("0.2.0+sharedb", False, False, False),
        ("0.2.0+sharedb.practice", True, False, False),
        ("0.10.0+shareda", False, False, False),
        ("0.2.0+sharedb", False, True, True),
        ("0.2.0+shareda", False, False, True),
    ],
)
def test_only_a_build_from_another_notebook_is_replaced(pip_calls, installed, has_model, needs_model, is_replaced):
    assert pip_calls(installed, has_model, needs_model) == [["git+file:///clone@b"]] * is_replaced


def test_an_nbtrain_that_stays_still_gets_the_packages_that_the_lesson_needs(pip_calls):
    assert pip_calls("0.2.0", True, extras=["pytest>=8", "nbtrain-absent>=1"]) == [["nbtrain-absent>=1"]]


def test_the_install_cell_alone_asks_for_the_cells_above(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    *_, install = first_cell.exact(None, Wheel("0.2.0+sharedb", b"wheel"), [], False)
    with pytest.raises(SystemExit, match="Run all cells, from the top"):
        exec(script_of([install]), {})


@pytest.mark.slow
def test_newer_code_without_the_practice_model_keeps_the_installed_one(monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": "venv"}))
    (site / "host.pth").write_text(sysconfig.get_path("purelib"))
    environment = os.environ | {"PYTHONPATH": "", "PIP_NO_DEPS": "1"}

    def run(built, needs_model):
        Path("cells.py").write_text(script_of(first_cell.exact(None, built, [], needs_model)))
        return subprocess.check_output(["venv/bin/python", "cells.py"], env=environment, text=True)

    assert run(wheel.build(True), True) == "Installing nbtrain...\n"
    assert run(wheel.build(False), False) == ""

    monkeypatch.setattr(wheel, "digest", lambda _: "newer")
    newer = wheel.build(False)
    assert run(newer, False) == "Installing nbtrain...\n"
    [record] = site.glob("nbtrain-*.dist-info/RECORD")
    assert record.parent.name == f"nbtrain-{newer.version}.dist-info"
    assert MODEL_FILE in record.read_text()
    for file in files_under(practice_model()):
        kept = site / "nbtrain/practice/model" / file.relative_to(practice_model())
        assert kept.read_bytes() == file.read_bytes()

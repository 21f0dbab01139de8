"""An editable install sees every file of the checkout, so only a built wheel shows what users would lack."""

import shutil
import zipfile
from pathlib import Path

from support.helpers import python

ROOT = Path(__file__).parents[1]
HOMES = {"nbtrain": "nbtrain", "notebooks": "nbtrain/notebooks", "widgets/nbtrain_widgets": "nbtrain_widgets"}


def test_the_wheel_has_every_file_of_the_packages_and_nothing_else(tmp_path):
    for folder in HOMES:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "setup.py", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    wanted = {
        f"{package}/{file.relative_to(tmp_path / folder).as_posix()}"
        for folder, package in HOMES.items()
        for file in (tmp_path / folder).rglob("*")
        if file.is_file() and (folder != "notebooks" or file.suffix == ".ipynb")
    }

    python("from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=tmp_path)

    [wheel] = (tmp_path / "dist").glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == wanted

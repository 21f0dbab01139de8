"""A wheel of the nbtrain that is running, made from its installed files. That needs no build tool and no network."""

from __future__ import annotations

import base64
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.files import digest, files_under
from nbtrain.core.practice import practice_model
from nbtrain.sharing.tutorials import TUTORIALS

_CODE = ("*.py", "py.typed", "static/*.js", "static/*.css", "profiles/*.json")
_ABOUT_WHEEL = "Wheel-Version: 1.0\nGenerator: nbtrain\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class Wheel:
    version: str
    """With a hash of the code, and ".practice" if it has that model, so that pip can tell two builds apart."""
    content: bytes

    @property
    def name(self) -> str:
        """The wheel's file name."""
        return f"nbtrain-{self.version}-py3-none-any.whl"


def build(with_practice_model: bool) -> Wheel:
    """Build a wheel of the nbtrain that is running, in memory."""
    installed = importlib.metadata.distribution("nbtrain")
    files = _code_files()
    mark = digest({name: _hash(content) for name, content in files.items()})[:10]
    version = f"{installed.version.partition('+')[0]}+shared{mark}"
    if with_practice_model:
        version += ".practice"
        files |= _read(files_under(practice_model()), Path(__file__).parents[1])
    about = {
        "METADATA": _metadata(installed, version),
        "WHEEL": _ABOUT_WHEEL,
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
        "licenses/LICENSE": installed.read_text("licenses/LICENSE") or "",
    }
    info = f"nbtrain-{version}.dist-info"
    files |= {f"{info}/{name}": text.encode() for name, text in about.items() if text}
    lines = [f"{name},sha256={_hash(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*lines, f"{info}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # without a date, so that the same code gives the same bytes
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content)  # a notebook packs it whole, which is a third smaller
    return Wheel(version, buffer.getvalue())


def _code_files() -> dict[str, bytes]:
    """By kind, since a checkout may also hold its owner's photos and runs."""
    files = {f"nbtrain/notebooks/{name}.ipynb": json.dumps(one.read()).encode() for name, one in TUTORIALS.items()}
    for package in ("nbtrain", "nbtrain_widgets"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        home = Path(spec.origin).parent
        found = [file for pattern in _CODE for file in home.rglob(pattern)]
        files |= _read(found, home)
    return files


def _read(files: Iterable[Path], package: Path) -> dict[str, bytes]:
    """Return the content of a package's files by their names in a wheel, without hidden ones."""
    contents = {}
    for file in sorted(files):
        inside = file.relative_to(package.parent)
        if not any(part.startswith(".") for part in inside.parts):
            contents[inside.as_posix()] = file.read_bytes()
    return contents


def _metadata(installed: importlib.metadata.Distribution, version: str) -> str:
    needs = [need for need in installed.requires or [] if "extra ==" not in need]
    lines = [
        "Metadata-Version: 2.1",
        "Name: nbtrain",
        f"Version: {version}",
        f"Requires-Python: {installed.metadata['Requires-Python']}",
        *(f"Requires-Dist: {need}" for need in needs),
    ]
    return "\n".join(lines) + "\n"


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()

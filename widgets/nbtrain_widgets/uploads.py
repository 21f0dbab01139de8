"""Keep uploaded files in a project's own photo folder, beside and never over what is there."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from nbtrain import UserError
from nbtrain.core.files import numbered, publishing
from nbtrain.data.trees import Zip


def store_uploads(files: dict[str, bytes], project: Path) -> list[Path]:
    if not files or not all(files.values()):
        raise UserError(
            "The upload arrived empty, as happens in Jupyter above about 10 MB. "
            "Upload fewer at a time, or type a folder's or a zip's path."
        )
    stored = []
    for name, content in files.items():
        path = project / "photos" / _safe(re.split(r"[/\\]", name)[-1])
        stored += _unpack(content, path) if path.suffix.lower() == ".zip" else [_store(content, path)]
    return stored


def _unpack(content: bytes, path: Path) -> list[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        tree = Zip(_store(content, Path(scratch, path.name)))
        with tree.archive:
            places = {name: [_safe(part) for part in name.split("/") if part.strip(".")] for name in tree.names}
            return [_store(tree.read(name), path.with_suffix("").joinpath(*parts)) for name, parts in places.items()]


def _store(content: bytes, wanted: Path) -> Path:
    path = next(path for path in numbered(wanted) if not path.exists() or path.read_bytes() == content)
    with publishing(path, durable=False) as aside:
        aside.write_bytes(content)
    return path


def _safe(name: str) -> str:
    return re.sub(r'[<>:"|?*\x00-\x1f]', "_", name).lstrip(".") or "upload"

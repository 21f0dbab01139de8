"""`Batch`: files on their way from the browser."""

from __future__ import annotations

import tempfile
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.files import GIB
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.core.secrets import refuse_tokens
from nbtrain.data.layouts.trees import MAX_FILES, MAX_UNPACKED_BYTES


class Batch:
    """Files that were chosen together. Their bytes arrive end to end, in pieces. None is used before all are whole."""

    def __init__(self, sizes: list[tuple[str, int]]) -> None:
        refuse_tokens({"A file's name": [name for name, _ in sizes]})
        if len(sizes) > MAX_FILES or sum(size for _, size in sizes) > MAX_UNPACKED_BYTES:
            raise UserError(f"An upload may have {MAX_FILES:,} files and {MAX_UNPACKED_BYTES // GIB} GiB. Send fewer.")
        self.sizes = sizes
        self.received = 0
        self._index = 0
        self._in_file = 0
        with explaining_full_disk("the upload"):
            self.scratch = tempfile.TemporaryDirectory(prefix="nbtrain-upload-")

    def add(self, offset: int, piece: bytes) -> None:
        """Take the bytes that follow the first `offset` of the whole batch."""
        if offset != self.received or offset + len(piece) > sum(size for _, size in self.sizes):
            raise UserError(
                "A piece of the upload was lost on the way, so nothing was added. Upload it again.",
                code="upload_piece_lost",
            )
        try:
            with explaining_full_disk("the upload"):
                self._spread(memoryview(piece))
        except OSError:
            self.scratch.cleanup()  # part of the piece may have been written, so the batch is of no more use
            raise
        self.received += len(piece)

    def files(self) -> list[tuple[str, Path]]:
        """Return each file's name, and where its bytes are."""
        if self.received != sum(size for _, size in self.sizes):
            raise UserError(
                "The upload did not arrive whole, so nothing was added. Upload it again.", code="upload_incomplete"
            )
        files = [(name, self._path(index)) for index, (name, _) in enumerate(self.sizes)]
        with explaining_full_disk("the upload"):
            for _, path in files:
                path.touch()  # an empty file got no piece
        return files

    def _spread(self, piece: memoryview) -> None:
        while piece:
            room = self.sizes[self._index][1] - self._in_file
            if not room:
                self._index += 1
                self._in_file = 0
                continue
            with self._path(self._index).open("ab") as file:
                self._in_file += file.write(piece[:room])
            piece = piece[room:]

    def _path(self, index: int) -> Path:
        return Path(self.scratch.name, str(index))

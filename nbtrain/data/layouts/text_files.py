"""Read the text of a caption file or a table, within a size limit."""

from __future__ import annotations

from nbtrain.core.errors import UserError
from nbtrain.core.text import NOT_UTF8, decode_text
from nbtrain.data.layouts.trees import Tree

MAX_CAPTION_MIB = 1
MAX_TABLE_MIB = 256


class UnreadableText(Exception):
    """A text file that cannot be used. The message is written to follow the file's name."""

    def __init__(self, message: str, start: str = "") -> None:
        super().__init__(message)
        self.start = start
        """The first part of a file in an unknown encoding. Its ASCII still shows whether it names the pictures."""


def read_text(tree: Tree, name: str, max_mib: int) -> str:
    """Return a file's text. Raises `UnreadableText`."""
    max_bytes = max_mib * 2**20
    try:
        data = tree.read(name, max_bytes + 1)
    except OSError as error:
        raise UnreadableText(f"cannot be read ({error}). Copy it again") from None
    if len(data) > max_bytes:
        raise UnreadableText(f"is over the limit of {max_mib} MiB. Shorten it, or remove it")
    if data.startswith(b"{\\rtf"):
        raise UnreadableText("is rich text. Save it as plain text")
    try:
        return decode_text(data, name)
    except UserError:
        start = data[: 2**16].replace(b"\0", b"").decode("ascii", "replace")
        raise UnreadableText(NOT_UTF8, start) from None

"""Turn a full disk into an error that says where, and what to do."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from nbtrain.core.errors import UserError

# safetensors passes on only the system's words, and not its error number.
_SYSTEM_WORDS = ("no space left on device", "quota exceeded", "not enough space on the disk")


class DiskFullError(OSError, UserError):
    """Raised when a write finds no room. It is also an `OSError`, so code that handles those handles this too."""

    def __init__(self, *arguments: object) -> None:
        OSError.__init__(self, *arguments)

    def __str__(self) -> str:
        if not self.filename:
            return "The disk is full. Free some space, or move the cache with NBTRAIN_CACHE, and try again."
        return f"The disk is full, so {self.filename} was not written. Free some space there, and try again."


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` says that a disk, or the user's quota on it, is full."""
    if not isinstance(error, OSError):
        return False
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    return any(words in str(error).lower() for words in _SYSTEM_WORDS)


@contextmanager
def explaining_full_disk(written: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Raise `DiskFullError` if the block runs out of disk space. `written` names what it writes, for the message."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise DiskFullError(errno.ENOSPC, "the disk is full", written or error.filename) from None

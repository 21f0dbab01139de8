"""Let `nbtrain clean` see whether a job is reading the cache."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nbtrain.core.files import cache_folder, remove


@contextmanager
def using_cache() -> Iterator[None]:
    """Mark the cache as in use. The system frees the lock if this process dies."""
    file = _folder() / f"nbtrain-{uuid.uuid4().hex}.lock"
    with ExitStack() as stack:
        stack.callback(remove, file)
        with suppress(OSError):  # a cache that cannot be written to is reported by the job itself
            stack.enter_context(FileLock(file))
        yield


def is_cache_in_use() -> bool:
    """Return whether any job on this machine is inside `using_cache`."""
    for file in _folder().glob("nbtrain-*.lock"):
        try:
            with FileLock(file, timeout=0):
                pass
        except Timeout:
            return True
        remove(file)
    return False


def _folder() -> Path:
    return cache_folder() / "in-use"

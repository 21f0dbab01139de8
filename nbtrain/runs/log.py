"""Write log.jsonl, which has one line for each event of a run. Lines are only ever added."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from nbtrain import events
from nbtrain.core.files import publishing
from nbtrain.core.run_folder import LOG
from nbtrain.runs import safe_files

_LINE_START = b'{"time": '


def prepare(run: Path, say: safe_files.Say) -> None:
    """Make the log ready for more lines: set aside a file that is not a log, and end a line that was cut off."""
    file = run / LOG
    if not file.exists():
        return
    if file.is_file():
        text = file.read_bytes()
        if _LINE_START.startswith(text[: len(_LINE_START)]):
            if text and not text.endswith(b"\n"):
                with file.open("ab") as log:
                    log.write(b"\n")
            return
    moved_to = safe_files.set_aside(run, file)
    say(f"{file} is not nbtrain's log, so it was moved to {moved_to}.")


def append(run: Path, segment_id: str, event: events.Event) -> None:
    """Add a line for the event. A failed write is ignored, since it must not end training."""
    fields = event.to_json().removeprefix("{")
    with suppress(OSError), (run / LOG).open("a", encoding="utf-8") as log:
        log.write(f'{{"time": {time.time():.1f}, "leg": "{segment_id}", {fields}\n')


def merge(source: Path, target: Path, say: safe_files.Say) -> None:
    """Add to the log in the folder `target` the complete lines that only the log in `source` has."""
    if not (source / LOG).is_file():
        return
    prepare(target, say)
    existing = b""
    if (target / LOG).exists():
        existing = (target / LOG).read_bytes()
    known = set(existing.splitlines(keepends=True))
    lines = (source / LOG).read_bytes().splitlines(keepends=True)
    new_lines = [line for line in lines if line not in known and line.endswith(b"\n")]
    if new_lines:
        # The file is replaced, since Drive never uploads one that keeps growing.
        with publishing(target / LOG) as scratch:
            scratch.write_bytes(existing + b"".join(new_lines))

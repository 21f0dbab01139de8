"""log.jsonl: a run's events, a line each. Lines are only ever added."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from nbtrain import events
from nbtrain.core.files import publishing
from nbtrain.core.run_folder import LOG
from nbtrain.runs import placing

_OPENING = b'{"time": '


def prepare(run: Path, say: placing.Say) -> None:
    """Set aside a file that is no log, and end a line that was cut off."""
    file = run / LOG
    if not file.exists():
        return
    text = file.read_bytes() if file.is_file() else b"?"
    if not _OPENING.startswith(text[: len(_OPENING)]):
        say(f"{file} is not nbtrain's log, so it was moved to {placing.set_aside(run, file)}.")
    elif text and not text.endswith(b"\n"):
        with file.open("ab") as log:
            log.write(b"\n")


def append(run: Path, leg: str, event: events.Event) -> None:
    with suppress(OSError), (run / LOG).open("a", encoding="utf-8") as log:
        log.write(f'{{"time": {time.time():.1f}, "leg": "{leg}", {event.to_json()[1:]}\n')


def merge(source: Path, target: Path, say: placing.Say) -> None:
    """Add the lines that `target` lacks. The file is written whole, since one that keeps growing never uploads."""
    if not (source / LOG).is_file():
        return
    prepare(target, say)
    there = (target / LOG).read_bytes() if (target / LOG).exists() else b""
    known = set(there.splitlines(keepends=True))
    lines = (source / LOG).read_bytes().splitlines(keepends=True)
    if new := [line for line in lines if line not in known and line.endswith(b"\n")]:
        with publishing(target / LOG) as aside:
            aside.write_bytes(there + b"".join(new))

"""How long to wait for a server that is busy, or that limits its visitors."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping

from nbtrain.core.bars import say

FIRST_WAIT = 2.0
MOST_UNASKED = 30.0
"""Seconds in all, where the server does not say how long to wait."""
MOST_ASKED = 330.0
"""The Hub counts requests over five minutes."""
MOST_TRIES = 5


class Patience:
    def __init__(self) -> None:
        self.began, self.tries = time.monotonic(), 0

    def wait(self, reason: str, headers: Mapping[str, str] | None = None) -> bool:
        """False, at once, if another try is not worth waiting for."""
        asked = asked_seconds(headers or {})
        seconds, most = (FIRST_WAIT * 2**self.tries, MOST_UNASKED) if asked is None else (asked, MOST_ASKED)
        self.tries += 1
        if self.tries >= MOST_TRIES or time.monotonic() - self.began + seconds > most:
            return False
        say(f"{reason}. Trying again in {math.ceil(seconds)} s.")
        time.sleep(seconds)
        return True


def asked_seconds(headers: Mapping[str, str]) -> float | None:
    found = re.fullmatch(r"\s*(\d{1,9})\s*", headers.get("Retry-After", "")) or re.search(
        r";\s*r=0;\s*t=(\d{1,9})", headers.get("RateLimit", "")
    )
    return float(found[1]) if found else None


def when_to_retry(headers: Mapping[str, str]) -> str:
    seconds = asked_seconds(headers)
    return f"Try again in {math.ceil(seconds / 60)} min" if seconds else "Try again in a few minutes"

"""Decide how long to wait before asking a busy or rate-limited server again.

The libraries parse the servers' headers, but their retry loops do not fit here:

- huggingface_hub retries file transfers by itself, but not `model_info`, `whoami`, `create_repo` or the request that
  makes a commit. Its `http_backoff` takes a URL, so it cannot wrap those calls.
- `http_backoff` and urllib3's `Retry` both sleep through a long `Retry-After`, such as 50 minutes, in place of giving
  up. `Retry` also sleeps silently, so a notebook would seem to hang.
- `Retry` ends when the response's headers arrive, so it does not cover a download that breaks halfway.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import suppress

from nbtrain.core.bars import say

FIRST_WAIT = 2.0
"""The first wait of the exponential backoff, in seconds."""
MAX_BACKOFF_SECONDS = 30.0
"""The total time to keep trying when the server does not say how long to wait."""
MAX_REQUESTED_SECONDS = 330.0
"""The total time to keep trying when it does. The Hub counts requests over five minutes."""
MAX_ATTEMPTS = 5


class RetryBudget:
    """Limit the number of attempts at one operation, and the time that they take together."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.failures = 0

    def wait(self, reason: str, headers: Mapping[str, str] | None = None) -> bool:
        """Print `reason`, and sleep before the next retry. Return False, without sleeping, once the budget is spent."""
        seconds = requested_wait(headers or {})
        time_limit = MAX_REQUESTED_SECONDS
        if seconds is None:
            seconds = FIRST_WAIT * 2**self.failures
            time_limit = MAX_BACKOFF_SECONDS

        self.failures += 1
        elapsed = time.monotonic() - self.started
        if self.failures >= MAX_ATTEMPTS or elapsed + seconds > time_limit:
            return False
        say(f"{reason}. Trying again in {math.ceil(seconds)} s.")
        time.sleep(seconds)
        return True


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a response's `Retry-After` or `RateLimit` header asks for, or None if neither does."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    malformed = (InvalidHeader, ValueError, OverflowError)
    with suppress(*malformed):
        return float(Retry().parse_retry_after(headers.get("Retry-After", "")))
    with suppress(*malformed):
        rate_limit = parse_ratelimit_headers(headers)
        if rate_limit and rate_limit.remaining == 0:
            return float(rate_limit.reset_in_seconds)
    return None


def when_to_retry(headers: Mapping[str, str]) -> str:
    """Return advice for an error message, such as "Try again in 5 min"."""
    seconds = requested_wait(headers)
    if seconds:
        return f"Try again in {math.ceil(seconds / 60)} min"
    return "Try again in a few minutes"

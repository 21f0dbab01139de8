"""Text that is true only for a while. Output outlives its kernel, and nothing can rewrite it then."""

from __future__ import annotations

import html
import time

from nbtrain.core.text import as_html

_CLOCKS_MAY_DIFFER_SECONDS = 60
_SCRIPT = """{
const place = document.currentScript.previousElementSibling;
const lasting = place.textContent;
if (Date.now() < place.dataset.until * 1000) {
  place.textContent = place.dataset.now;
  setTimeout(() => (place.textContent = lasting), place.dataset.seconds * 1000);
}
}"""


def fleeting_text(now: str, lasting: str, seconds: float) -> str:
    """Return HTML that shows `now` for some seconds, and then `lasting`. Without scripts, it shows only `lasting`."""
    until = time.time() + seconds + _CLOCKS_MAY_DIFFER_SECONDS
    data = f'data-now="{html.escape(now)}" data-seconds="{seconds:.0f}" data-until="{until:.0f}"'
    return f"<div {data}>{as_html(lasting)}</div><script>{_SCRIPT}</script>"

"""Hand a file to the computer that runs the browser."""

from __future__ import annotations

import base64
import html
from pathlib import Path

from nbtrain.core import hosts
from nbtrain_widgets import parts

_LARGEST_LINK = 25 * 2**20


def offer(file: Path) -> str:
    """Return HTML with a link, or with what to do instead. On Colab, the download starts by itself."""
    if hosts.on_colab():
        return parts.text(hosts.download_in_colab(file))
    if file.stat().st_size > _LARGEST_LINK:
        return parts.text("It is too large for a link: right-click it in the file browser, and choose Download.")
    content = base64.b64encode(file.read_bytes()).decode()
    name = html.escape(file.name)
    return (
        f'<a style="color:{parts.BLUE}" download="{name}"'
        f' href="data:application/octet-stream;base64,{content}">Save {name}</a>'
    )

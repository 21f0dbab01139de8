"""A job's settings as others may see them."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from nbtrain.core.job import POLICIES

_PUBLIC_SITES = re.compile(r"(www\.)?(civitai\.(com|green|red)|huggingface\.co|hf\.co)")


def is_private_place(place: str) -> bool:
    """A path on this machine, or a link whose query may be a signature that grants access."""
    if "://" not in place:
        return re.match(r"[/\\]|[A-Za-z]:[/\\]", place) is not None
    return "?" in place and not _PUBLIC_SITES.fullmatch(urlsplit(place).netloc)


def without_private(settings: dict[str, Any]) -> dict[str, Any]:
    private = POLICIES.where(lambda policy: policy.private)
    return {name: value for name, value in settings.items() if value is not None and name not in private}

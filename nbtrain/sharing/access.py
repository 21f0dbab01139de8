"""Find the Hub repos in a job's settings that others cannot read."""

from __future__ import annotations

import re
from typing import Any

from nbtrain.models import hub_calls
from nbtrain.settings.field_types import as_list
from nbtrain.settings.job import POLICIES

PRIVATE = "is private, or does not exist"
GATED = "is gated"
UNKNOWN = "may be private: the Hub could not be asked"

_SECONDS = 20
_HUB_ID = re.compile(r"(?:https://(?:www\.)?(?:huggingface|hf)\.co/(?:datasets/)?)?([\w.-]+/[\w.-]+)(?:[/?].*)?")


def restricted_repos(settings: dict[str, Any]) -> dict[str, str]:
    """Return, for each repo that somebody without a token cannot read, the reason. `settings` holds no local path."""
    restricted = {}
    for name in POLICIES.where(lambda policy: policy.path and policy.path.takes_hub_id):
        kind = POLICIES[name].path
        assert kind
        repo_type = "dataset" if kind.holds_pictures else "model"
        for part in [settings, *settings.get("concepts", [])]:
            for found in map(_HUB_ID.fullmatch, as_list(part.get(name))):
                if found and (reason := _restriction(found[1], repo_type)):
                    restricted[found[1]] = reason
    return restricted


def _restriction(repo: str, repo_type: str) -> str | None:
    from huggingface_hub import HfApi

    try:
        info = HfApi().repo_info(repo, repo_type=repo_type, token=False, timeout=_SECONDS)
    except Exception as error:
        # The Hub does not tell a stranger whether a private repo exists.
        if hub_calls.status_of(error) in (401, 403, 404):
            return PRIVATE
        return UNKNOWN
    if getattr(info, "gated", False):
        return GATED
    return None

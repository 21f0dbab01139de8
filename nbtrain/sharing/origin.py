"""The git commit that this nbtrain was installed from, if others can get it too."""

from __future__ import annotations

import importlib.metadata
import ipaddress
import json
import os
import re
import socket
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from nbtrain.core.files import nearest_existing

_GITHUB = re.compile(r"(?:https://(?:[^/@]+@)?|ssh://git@|git@)github\.com[/:]([\w.-]+/[\w.-]+?)(?:\.git)?/?")
_SECONDS = 20


@dataclass(frozen=True)
class Origin:
    url: str
    commit: str

    @property
    def pinned(self) -> str:
        return f"{self.url}@{self.commit}"

    @property
    def is_on_the_internet(self) -> bool:
        """False for a host of the local network, which Colab cannot reach."""
        if _GITHUB.fullmatch(self.url):
            return True
        with suppress(OSError, ValueError):
            return ipaddress.ip_address(socket.gethostbyname(urlsplit(self.url).hostname or "")).is_global
        return False

    def colab_link(self, tutorial: str) -> str | None:
        github = _GITHUB.fullmatch(self.url)
        return github and _colab_link(github[1], self.commit, f"notebooks/{tutorial}.ipynb")


def reachable_origin() -> Origin | None:
    """pip notes where a package came from. It counts if git can read it there without a login."""
    try:
        noted = json.loads(importlib.metadata.distribution("nbtrain").read_text("direct_url.json") or "")
        url, commit, is_git = noted["url"], noted["vcs_info"]["commit_id"], noted["vcs_info"]["vcs"] == "git"
    except (ValueError, KeyError, TypeError):
        return None
    if github := _GITHUB.fullmatch(url):  # a public repo can be read over https, however it was cloned
        url = url if url.startswith("https://github.com/") else f"https://github.com/{github[1]}"
    if not (is_git and re.fullmatch(r"(https?|git)://[\w.:/~%+-]+", url) and re.fullmatch(r"[0-9a-f]{40,64}", commit)):
        return None
    return Origin(url, commit) if _git("ls-remote", url) is not None else None


def colab_link_of(file: Path) -> str | None:
    """Where Colab will find a file in a clone from GitHub, once it is pushed."""
    questions = (("remote", "get-url", "origin"), ("branch", "--show-current"), ("rev-parse", "--show-prefix"))
    folder = nearest_existing(file.parent)
    remote, branch, prefix = (_git("-C", str(folder), *question) for question in questions)
    github = _GITHUB.fullmatch(remote or "")
    return (
        _colab_link(github[1], branch, f"{prefix}{file.relative_to(folder).as_posix()}") if github and branch else None
    )


def _colab_link(repo: str, revision: str, path: str) -> str:
    return f"https://colab.research.google.com/github/{repo}/blob/{quote(revision)}/{quote(path)}"


def _git(*arguments: str) -> str | None:
    """As a stranger would run it, without saved logins. None if it fails."""
    with tempfile.TemporaryDirectory() as empty, suppress(OSError, subprocess.SubprocessError):
        # HOME holds .netrc. The user's settings stay, for a proxy.
        anonymous = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GIT_SSH_COMMAND": "false", "HOME": empty}
        settings = {"GIT_CONFIG_GLOBAL": str(Path.home() / ".gitconfig")}
        command = ["git", "-c", "credential.helper=", "-c", "core.askPass=", "-c", "http.extraHeader=", *arguments]
        return subprocess.run(
            command,
            env=settings | dict(os.environ) | anonymous,
            cwd=empty,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            check=True,
        ).stdout.strip()
    return None

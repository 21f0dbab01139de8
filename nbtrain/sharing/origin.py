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
_PLAIN_URL = re.compile(r"(https?|git)://[\w.:/~%+-]+")  # without a login, and safe inside a cell's string
_COMMIT = re.compile(r"[0-9a-f]{40,64}")
_SECONDS = 20


@dataclass(frozen=True)
class Origin:
    """A commit of a git repository."""

    url: str
    commit: str

    @property
    def pinned(self) -> str:
        """The URL with its commit, as pip takes it after `git+`."""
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
        """Return the link that opens a committed tutorial in Colab, or None if the repository is not on GitHub."""
        github = _GITHUB.fullmatch(self.url)
        if not github:
            return None
        return _colab_link(github[1], self.commit, f"notebooks/{tutorial}.ipynb")


def reachable_origin() -> Origin | None:
    """Return the commit that pip installed nbtrain from, if git can read it without a login."""
    try:
        noted = json.loads(importlib.metadata.distribution("nbtrain").read_text("direct_url.json") or "")
        url = noted["url"]
        commit = noted["vcs_info"]["commit_id"]
        is_git = noted["vcs_info"]["vcs"] == "git"
    except (ValueError, KeyError, TypeError):
        return None
    github = _GITHUB.fullmatch(url)
    if github and not url.startswith("https://github.com/"):  # a public repo can be read over https
        url = f"https://github.com/{github[1]}"
    if not (is_git and _PLAIN_URL.fullmatch(url) and _COMMIT.fullmatch(commit)):
        return None
    if _git("ls-remote", url) is None:
        return None
    return Origin(url, commit)


def colab_link_of(file: Path) -> str | None:
    """Return where Colab will find a file in a clone from GitHub, once it is pushed."""
    folder = nearest_existing(file.parent)
    remote = _git("-C", str(folder), "remote", "get-url", "origin")
    branch = _git("-C", str(folder), "branch", "--show-current")
    github = _GITHUB.fullmatch(remote or "")
    if not github or not branch:
        return None
    prefix = _git("-C", str(folder), "rev-parse", "--show-prefix")
    return _colab_link(github[1], branch, f"{prefix}{file.relative_to(folder).as_posix()}")


def _colab_link(repo: str, revision: str, path: str) -> str:
    return f"https://colab.research.google.com/github/{repo}/blob/{quote(revision)}/{quote(path)}"


def _git(*arguments: str) -> str | None:
    """Run git as a stranger would, without saved logins. Return its output, or None if it fails."""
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

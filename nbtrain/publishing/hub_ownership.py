"""Tell the files that nbtrain wrote to a Hub repo from those that somebody else wrote or edited.

Each push lists its files' hashes in comments at the end of job.toml, so any machine can tell, whatever has become of
the repo's history.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.models.hub_calls import with_retries
from nbtrain.publishing.hub_access import TIMEOUT_SECONDS
from nbtrain.runs.checksums import Checksum

JOB_FILE = "job.toml"
COMMIT_TITLE = "Upload step {step} with nbtrain"
Files = dict[str, Path | bytes]
"""Contents, by their names in the repo."""

_LIST_HEADING = b"\n# nbtrain wrote these files. It replaces one only while it has this SHA-256.\n"
# A line of that list: "# 9f86d081...0f00a08 images/0.png".
_LIST_LINE = re.compile(r"^# ([0-9a-f]{64}) (.+?)\r?$", re.MULTILINE)
# The title of a push's commit: "Upload step 800 with nbtrain".
_OUR_COMMIT_TITLE = re.compile(COMMIT_TITLE.format(step=r"\d+"))


@dataclass(frozen=True)
class Changes:
    """What a push would do to the files that a repo has."""

    conflicts: list[str] = field(default_factory=list)
    """Files in its way that nbtrain did not write, or that were edited since."""
    leftovers: list[str] = field(default_factory=list)
    """Files that an earlier push wrote and this one does not."""


def with_file_list(files: Files) -> Files:
    """Return the files, with a list of their hashes added to job.toml. Its own hash covers all lines above it."""
    job = files[JOB_FILE]
    assert isinstance(job, bytes)
    job += _LIST_HEADING
    for name in sorted(files.keys() - {JOB_FILE}):
        job += _list_line(name, files[name])
    job += _list_line(JOB_FILE, job)
    return files | {JOB_FILE: job}


class RemoteRepo:
    """A repo's files at its latest commit."""

    def __init__(self, api: Any, repo_id: str) -> None:
        self.api = api
        self.repo_id = repo_id
        info = with_retries(lambda: api.model_info(repo_id, files_metadata=True, timeout=TIMEOUT_SECONDS))
        self.is_private: bool = info.private is not False
        self.commit: str | None = info.sha
        self.files = {file.rfilename: file for file in info.siblings or []}

    def changes(self, files: Files) -> Changes:
        """Return what pushing `files` would replace of other people's, and what it would make obsolete of nbtrain's."""
        ours = self._written_by_nbtrain()
        conflicts = []
        for name in sorted(self.files.keys() & files.keys() - ours):
            if self._sha256(name) != _sha256(files[name]):
                conflicts.append(name)
        return Changes(conflicts, sorted(ours - files.keys()))

    def _written_by_nbtrain(self) -> set[str]:
        """Return the names of the files that an earlier push wrote and that nobody has edited since."""
        if JOB_FILE not in self.files:
            return set()
        job = self._download(JOB_FILE)
        listed = {name: sha256 for sha256, name in _LIST_LINE.findall(job.decode(errors="replace"))}
        if not listed:
            return self._last_changed_by_nbtrain()
        ours = set()
        for name in listed.keys() & self.files.keys() - {JOB_FILE}:
            if self._sha256(name) == listed[name]:
                ours.add(name)
        above_last_line = job[: job.rfind(b"\n", 0, -1) + 1]
        if job == above_last_line + _list_line(JOB_FILE, above_last_line):
            ours.add(JOB_FILE)
        return ours

    def _last_changed_by_nbtrain(self) -> set[str]:
        """Go by the title of each file's last commit, for a repo whose job.toml has no list."""
        tree = with_retries(
            lambda: list(self.api.list_repo_tree(self.repo_id, recursive=True, expand=True, revision=self.commit))
        )
        ours = set()
        for entry in tree:
            if entry.path in self.files and entry.last_commit and _OUR_COMMIT_TITLE.fullmatch(entry.last_commit.title):
                ours.add(entry.path)
        return ours

    def _sha256(self, name: str) -> str:
        # The Hub states the hash of large files. The others are small enough to fetch.
        if self.files[name].lfs:
            return str(self.files[name].lfs.sha256)
        return _sha256(self._download(name))

    def _download(self, name: str) -> bytes:
        """Read a file into memory, so that a push needs no room on the disk for it."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        def download() -> bytes:
            url = hf_hub_url(self.repo_id, name, revision=self.commit)
            response = get_session().get(url, headers=build_hf_headers(token=self.api.token), follow_redirects=True)
            hf_raise_for_status(response)
            return bytes(response.content)

        return with_retries(download)


def _list_line(name: str, content: Path | bytes) -> bytes:
    return f"# {_sha256(content)} {name}\n".encode()


def _sha256(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    return str(Checksum.of(content).sha256)

"""`Settings`: a project's one saved state, in form.json, and the three ways to change it.

The form, a cell's arguments and a hand edit of job.toml each come down to a dict of what has changed, which
`Draft.apply` takes. So the latest change wins, and it changes nothing else. job.toml then follows the state.
"""

from __future__ import annotations

import copy
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from nbtrain.core import hosts
from nbtrain.core.errors import UserError
from nbtrain.core.files import digest, file_digest, free_name, read_json, write_text
from nbtrain.core.run_folder import FORM
from nbtrain.core.secrets import refuse_tokens, without_tokens
from nbtrain.migrations import form_format_1
from nbtrain.projects.differences import changed_captions, changes_between, is_same
from nbtrain.projects.draft import ANSWERS, KINDS, PAIRED_KINDS, UNSET, Draft, portable
from nbtrain.projects.validating import Validated, validated
from nbtrain.settings import jobfile
from nbtrain.settings.job import POLICIES, Job, ModelJob, read_settings

JOB_FILE = "job.toml"
FORMAT = 2
_DRAFT = TypeAdapter(Draft)
_KEPT_BY_THE_FORM = ("captions", "excluded", "output")


class Settings:
    def __init__(self, folder: Path) -> None:
        hosts.require_mounted(folder)
        self.folder = folder
        self.job_file = folder / JOB_FILE
        self.lock = threading.RLock()  # a widget's callback may run beside a cell
        self._draft = Draft()
        self._files = ["unread"]
        self._validated: Validated | None = None
        self._unreadable: UserError | None = None

    @property
    def draft(self) -> Draft:
        """The saved state, with any hand edit of job.toml taken in."""
        with self.lock:
            if self._files != self._hashes():
                self._read()
            return self._draft

    @property
    def validated(self) -> Validated:
        """The job without its wrong settings, and a finding for each of those."""
        with self.lock:
            draft = self.draft
            if self._validated is None:
                self._validated = validated(draft, self.folder)
            if self._unreadable:
                findings = UserError(str(self._unreadable)).as_findings("unreadable_job_file", "job")
                return Validated(self._validated.job, (*findings, *self._validated.mistakes))
            return self._validated

    @property
    def job(self) -> Job:
        """Raises `UserError` while a setting is wrong."""
        return self.validated.required()

    @contextmanager
    def changing(self) -> Iterator[Draft]:
        """Yield the draft as it is on disk, and save what becomes of it."""
        with self.lock:
            before = self.draft
            # One level deep is enough: a change replaces what is inside these.
            draft = Draft(**{name: copy.copy(value) for name, value in vars(before).items()})
            yield draft
            if draft != before or not all(self._files):
                self._write(draft)

    def apply(self, changes: dict[str, Any]) -> None:
        """Make a change in the form."""
        refuse_tokens(changes)
        with self.changing() as draft:
            draft.apply(as_stored(changes), self.folder)

    def take_arguments(self, arguments: dict[str, Any]) -> None:
        """Apply those of a cell's arguments that it did not have, at that value, when it last ran."""
        _require_known(arguments)
        arguments = portable(as_stored(arguments), self.folder)
        is_new = not any(map(os.path.exists, (self.folder / FORM, self.job_file)))
        with self.changing() as draft:
            if draft.arguments is None:  # there is no record of the cell, so what is saved is the later word
                draft.arguments = arguments or None
                return
            earlier = draft.arguments
            changes = {name: value for name, value in arguments.items() if (name, value) not in earlier.items()}
            if changes.get("kind") in PAIRED_KINDS and "prompt" in arguments:  # the kind was forgotten at first
                changes["prompt"] = arguments["prompt"]
            if isinstance(changes.get("captions"), dict):
                changes["captions"] = changed_captions(draft.captions, earlier.get("captions"), changes["captions"])
            draft.apply(changes, self.folder)
            draft.arguments = arguments
            if is_new:
                draft.former_name = ""

    def overruled_arguments(self) -> dict[str, tuple[Any, Any]]:
        """Return the cell's arguments that a later change has overruled: each one's value, and the one that holds."""
        draft = self.draft
        holding = draft.merged() | draft.answers()
        overruled = {}
        for name, value in (draft.arguments or {}).items():
            is_typed_so = is_same(value, draft.settings.get(name, holding.get(name)))
            if name not in _KEPT_BY_THE_FORM and not is_typed_so and not is_same(value, holding.get(name)):
                overruled[name] = (value, holding.get(name))
        return overruled

    def set_job_file_aside(self) -> Path:
        """Write job.toml anew, and return where the one that could not be read is kept."""
        with self.lock:
            kept = self.job_file.rename(free_name(self.folder / "job-with-a-mistake.toml"))
            self._write(self.draft)
            return kept

    def _hashes(self) -> list[str]:
        return [_hash(self.folder / FORM), _hash(self.job_file)]

    def _read(self) -> None:
        hosts.require_mounted(self.folder)
        has_form, has_job_file = self._files = self._hashes()
        try:
            draft = _read_form(self.folder / FORM) if has_form else Draft()
        except UserError:
            self._files = ["unread"]
            raise
        self._draft = draft
        self._validated = None
        self._unreadable = None
        if not has_job_file or not self.job_file.stat().st_size:
            draft.in_job_file = {}
            return
        if not has_form:
            draft.arguments = None
        if draft.in_job_file is not None and self._job_mark() == draft.saved_job:
            return
        try:
            self._take_hand_edit(draft, is_first_sight=not has_form)
        except UserError as error:
            self._unreadable = error
            return
        with suppress(OSError):  # the next change on screen says so
            self._write(draft)

    def _take_hand_edit(self, draft: Draft, is_first_sight: bool) -> None:
        """Apply what has changed in job.toml since it was last read or written."""
        mark = self._job_mark()
        now = as_stored(read_settings(self.job_file))
        refuse_tokens(now)
        before = draft.in_job_file
        if before is None:
            before = now if mark == draft.saved_job else draft.merged()
        earlier_objective = draft.objective
        draft.apply(_as_changes(before, now, draft), self.folder)
        draft.in_job_file = now
        draft.saved_job = mark
        if is_first_sight or draft.objective is not earlier_objective:  # the answers on the first screen no longer fit
            with suppress(UserError):
                draft.adopt(draft.job(self.folder), self.folder)

    def _write(self, draft: Draft) -> None:
        hosts.require_mounted(self.folder)
        checked = validated(draft, self.folder)
        try:
            if checked.job and not self._unreadable:
                self._update_job_file(draft, checked)
            # On one line, since indenting thousands of captions is slow.
            write_text(self.folder / FORM, json.dumps({"format": FORMAT, **_DRAFT.dump_python(draft)}) + "\n")
        finally:  # in a folder that cannot be written to, the change still holds until the kernel ends
            self._draft = draft
            self._files = self._hashes()
            self._validated = checked

    def _update_job_file(self, draft: Draft, checked: Validated) -> None:
        """Change the lines of job.toml that differ from the draft. A wrong value is not written."""
        assert checked.job
        in_file = draft.in_job_file or {}
        typed = draft.merged()
        valid = portable(checked.job.given(), self.folder)
        wrong = {mistake.setting for mistake in checked.mistakes}
        changes = {
            name: value
            for name, value in changes_between(in_file, valid).items()
            if not (name in in_file and (name in wrong or in_file[name] == typed.get(name)))
        }
        if changes:
            after = {name: value for name, value in (in_file | changes).items() if value is not None}
            jobfile.update(self.job_file, after, changes.keys(), POLICIES)
            draft.in_job_file = after
            draft.saved_job = self._job_mark()

    def _job_mark(self) -> str:
        return digest(self.job_file.read_bytes().hex())


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values as they come back from form.json."""
    return dict(json.loads(json.dumps(to_jsonable_python(values, fallback=str, inf_nan_mode="strings"))))


def _require_known(arguments: dict[str, Any]) -> None:
    refuse_tokens(arguments)
    if arguments.get("kind", "subject") not in KINDS:
        raise UserError(f"kind is {arguments['kind']!r}. Choose one of {', '.join(KINDS)}.")
    for question in ANSWERS:
        if not isinstance(arguments.get(question, ""), str):
            raise UserError(f"{question} is {arguments[question]!r}, and must be text.")
    if unknown := arguments.keys() - Job.model_fields.keys() - set(ANSWERS):
        ModelJob(model="sd15", **dict.fromkeys(unknown))  # raises, with a hint


def _as_changes(before: dict[str, Any], now: dict[str, Any], draft: Draft) -> dict[str, Any]:
    """Return a hand edit as changes to the draft. The file also holds what the first screen's answers imply."""
    implied = draft.implied()
    changes = changes_between(before, now)
    for name, value in changes.items():
        if name in ANSWERS:
            raise UserError(f"{JOB_FILE}: {name} is no setting of a job. Take it out, and set it in the form.")
        if value is None and implied.get(name):
            changes[name] = UNSET
        elif name == "captions" and isinstance(value, dict):
            changes[name] = changed_captions(draft.captions, before.get(name), value)
    return changes


def _read_form(file: Path) -> Draft:
    try:
        stored = without_tokens(read_json(file))
        stored_format = stored.get("format", 1)
        if stored_format == 1:
            stored = form_format_1.upgraded(stored)
        if stored_format <= FORMAT:
            return _DRAFT.validate_python(stored)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UserError(
            f"{file} is damaged. Delete it; the form then starts from {JOB_FILE}.", code="damaged_form_file"
        ) from None
    raise UserError(f"{file} has format {stored_format}, from a newer nbtrain. Upgrade nbtrain.")


def _hash(file: Path) -> str:
    with suppress(OSError):
        return file_digest(file)
    return ""

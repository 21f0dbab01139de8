"""`Settings`: a project's form.json and job.toml. Every change reads them first, so the latest one wins."""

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

from nbtrain.core import hosts, jobfile
from nbtrain.core.errors import UserError
from nbtrain.core.files import digest, file_digest, free_name, read_json, write_text
from nbtrain.core.job import POLICIES, Job, merged
from nbtrain.core.run_folder import FORM
from nbtrain.core.secrets import refuse_tokens, without_tokens
from nbtrain.migrations import form_format_1
from nbtrain.projects.draft import ANSWERS, KINDS, PAIRED_KINDS, Draft, portable

JOB_FILE = "job.toml"
FORMAT = 2
_DRAFT = TypeAdapter(Draft)


class Settings:
    def __init__(self, folder: Path) -> None:
        hosts.require_mounted(folder)
        self.folder, self.job_file = folder, folder / JOB_FILE
        self.lock = threading.RLock()  # a widget's callback may run beside a cell
        self.note = ""
        """What the last change has to tell."""
        self._draft, self._state = Draft(), ["unread"]
        self._job: Job | UserError | None = None
        self._unreadable: UserError | None = None

    @property
    def draft(self) -> Draft:
        with self.lock:
            if self._state != self._files_state():
                self._read()
            return self._draft

    @property
    def job(self) -> Job:
        """Raises `UserError` while a setting is wrong."""
        with self.lock:
            draft = self.draft
            self._job = self._job or self._unreadable or _job_or_error(draft, self.folder)
            if isinstance(self._job, UserError):
                raise UserError(str(self._job), self._job.findings)
            return self._job

    @contextmanager
    def changing(self) -> Iterator[Draft]:
        """Yield the draft as it is on disk, and save what becomes of it."""
        with self.lock:
            before = self.draft
            # One level deep is enough: a change replaces what is inside these.
            yield (draft := Draft(**{name: copy.copy(value) for name, value in vars(before).items()}))
            if draft != before or not (self.folder / FORM).exists():
                self._write(draft, is_new_job=draft.merged() != before.merged())

    def take_arguments(self, arguments: dict[str, Any]) -> None:
        """Those of a notebook's cell, which apply when they are new or have changed since it last ran."""
        refuse_tokens(arguments)
        if arguments.get("kind", "subject") not in KINDS:
            raise UserError(f"kind is {arguments['kind']!r}. Choose one of {', '.join(KINDS)}.")
        for question in ANSWERS:
            if not isinstance(arguments.get(question, ""), str):
                raise UserError(f"{question} is {arguments[question]!r}, and must be text.")
        if unknown := arguments.keys() - Job.model_fields.keys() - set(ANSWERS):
            Job(model="sd15", images="photos", output="run", **dict.fromkeys(unknown))  # raises, with a hint
        arguments = portable(as_stored(arguments), self.folder)
        is_fresh = not any(map(os.path.exists, (self.folder / FORM, self.job_file)))
        with self.changing() as draft:
            # Without a record of the cell, as in format 1, what is saved is the later word.
            earlier = {} if is_fresh else arguments if draft.arguments is None else draft.arguments
            changed = {name: value for name, value in arguments.items() if (name, value) not in earlier.items()}
            if changed.get("kind") in PAIRED_KINDS and "prompt" in arguments:  # the kind was forgotten at first
                changed["prompt"] = arguments["prompt"]
            for question in ANSWERS:
                if question in changed:
                    draft.answer(question, changed.pop(question))
            if isinstance(changed.get("captions"), dict):
                changed["captions"] = _merged(draft.captions, earlier.get("captions"), changed["captions"])
            draft.update(changed, self.folder)
            draft.arguments = merged(earlier, arguments) if arguments or is_fresh else draft.arguments
            draft.former_name = "" if is_fresh else draft.former_name

    def _files_state(self) -> list[str]:
        return [_hash(self.folder / FORM), _hash(self.job_file)]

    def _read(self) -> None:
        hosts.require_mounted(self.folder)
        state, draft = self._files_state(), Draft()
        if state[0]:
            draft = _read_form(self.folder / FORM)
        self._job = self._unreadable = None
        if state[1] and (mark := self._job_mark()) != draft.saved_job:
            try:
                draft.adopt(Job.load(self.job_file), self.folder)
                draft.saved_job = mark
            except UserError as error:
                self._unreadable = error
        self._draft, self._state = draft, state

    def _write(self, draft: Draft, is_new_job: bool) -> None:
        """job.toml is written only for another job, so that comments in it last as long as they can."""
        hosts.require_mounted(self.folder)
        job = _job_or_error(draft, self.folder)
        try:
            if is_new_job and self._unreadable:
                kept = self.job_file.rename(free_name(self.folder / "job-with-a-mistake.toml"))
                self.note = f"{JOB_FILE} had a mistake, so none of its last edit applies. It is kept as {kept.name}."
                self._unreadable = None
            if isinstance(job, Job) and (is_new_job or not self.job_file.exists()):
                jobfile.write(self.job_file, job.given(), POLICIES)
                draft.saved_job = self._job_mark()
            # On one line, since indenting thousands of captions is slow.
            write_text(self.folder / FORM, json.dumps({"format": FORMAT, **_DRAFT.dump_python(draft)}) + "\n")
        finally:  # in a folder that cannot be written to, the change still holds until the kernel ends
            self._draft, self._state, self._job = draft, self._files_state(), self._unreadable or job

    def _job_mark(self) -> str:
        return digest(self.job_file.read_bytes().hex())


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """As they come back from form.json."""
    return dict(json.loads(json.dumps(to_jsonable_python(values, fallback=str, inf_nan_mode="strings"))))


def _read_form(file: Path) -> Draft:
    try:
        stored = without_tokens(read_json(file))
        stored_format = stored.get("format", 1)
        if stored_format == 1:
            stored = form_format_1.upgraded(stored)
        if stored_format <= FORMAT:
            return _DRAFT.validate_python(stored)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{file} is damaged. Delete it; the form then starts from {JOB_FILE}.") from None
    raise UserError(f"{file} has format {stored_format}, from a newer nbtrain. Upgrade nbtrain.")


def _merged(edits: dict[str, str], before: Any, now: dict[str, str]) -> dict[str, str]:
    """Only the captions that changed in the cell, and not those that were typed into the grid since."""
    before = before if isinstance(before, dict) else {}
    kept = {file: text for file, text in edits.items() if file in now or before.get(file) != text}
    return kept | {file: text for file, text in now.items() if before.get(file) != text}


def _job_or_error(draft: Draft, folder: Path) -> Job | UserError:
    try:
        return draft.job(folder)
    except UserError as error:
        return error


def _hash(file: Path) -> str:
    with suppress(OSError):
        return file_digest(file)
    return ""

"""Push a run to the Hub: one commit of a listed set of files."""

from __future__ import annotations

import html
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.errors import UserError, listing, summary
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.core.remedies import Remedy
from nbtrain.models.hub_calls import with_retries
from nbtrain.publishing.gallery import Gallery, default_gallery, require_own_base, require_typed_prompts, typed_prompts
from nbtrain.publishing.gallery_choice import GalleryChoice
from nbtrain.publishing.hub_access import client, explaining_hub_errors
from nbtrain.publishing.hub_ownership import COMMIT_TITLE, Changes, Files, RemoteRepo
from nbtrain.publishing.hub_upload import Upload
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.settings.job import Job


class Pushed(str):
    """The repo's URL. In a notebook it also shows the files and the gallery."""

    heading: str
    files: dict[str, int]
    """Sizes, by name."""
    gallery: Gallery
    left_out: Gallery
    """Pictures that the user has taken out of the gallery."""
    removed: list[str]
    conflicts: list[str]
    """Files in the way that nbtrain did not write. Only a push with `overwrite` replaces them."""
    warnings: list[str]

    @property
    def url(self) -> str:
        """Return the URL as a plain string."""
        return str(self)

    def describe(self) -> str:
        """Return a report of what was sent, or would be: the files, the gallery and any warnings."""
        lines = []
        for name, size in self.files.items():
            line = f"{name} ({size / 1e6:.2f} MB)"
            if name in self.conflicts:
                line += ", in place of a file that nbtrain did not write"
            lines.append(line)
        lines += [f"{name}: removed, as left from an earlier push" for name in self.removed]
        for index, (file, prompt) in enumerate(self.gallery.items()):
            lines.append(f'images/{index}.png is {file.name}: "{prompt}"')
        return "\n".join([listing(f"{self.heading} {self.url}", lines), *self.warnings])

    def _repr_html_(self) -> str:
        tiles = [(pictures.load(file), prompt) for file, prompt in self.gallery.items()]
        return f"<pre>{html.escape(self.describe())}</pre>{pictures.html_grid(tiles)}"


def push_step(
    history: History,
    weights: Entry,
    repo_id: str,
    gallery: Gallery | None,
    *,
    public: bool,
    dry_run: bool,
    overwrite: bool,
) -> Pushed:
    """Push one step's weights, with the settings that it was trained with.

    Without a `gallery`, a push takes the pictures that the step's last dry run showed, less those that were unticked.
    """
    run = history.folders[0]
    record = history.record_at(weights.step)
    current_job = Job(**history.require_record().job)

    choice = GalleryChoice.load(run)
    is_new_preview = dry_run and gallery is None
    if is_new_preview or not choice.has_offered(weights):
        choice.offer(weights, default_gallery(run, record, weights.step))
    if gallery is not None:
        choice.choose(weights, gallery)
    selection = choice.selection(weights)
    require_typed_prompts(selection.gallery, typed_prompts(Job(**record.job)) | typed_prompts(current_job))
    require_own_base(selection.gallery, record)
    warnings = []
    if dry_run or gallery is not None:
        try:
            choice.save()
        except (OSError, UserError) as error:  # a push may be the only way to rescue a run from a full disk
            warnings.append(f"This gallery cannot be remembered, so name it with gallery= next time. {summary(error)}")

    unfinished_steps = None
    if not history.is_finished:
        unfinished_steps = current_job.steps
    upload = Upload(record, weights, selection.gallery, current_job.tags_in_file, unfinished_steps)
    send = _dry_run if dry_run else _push
    with explaining_full_disk():
        pushed = send(upload, repo_id, public, overwrite)
    pushed.gallery = selection.gallery
    pushed.left_out = selection.left_out
    pushed.warnings = warnings
    return pushed


def _push(upload: Upload, repo_id: str, public: bool, overwrite: bool) -> Pushed:
    """Commit the upload. The repo becomes public last of all, so that a push which fails shows nothing to anyone."""
    api = client()
    with explaining_hub_errors(repo_id, api.token):
        url = with_retries(lambda: api.create_repo(repo_id, private=True, exist_ok=True))
        repo = RemoteRepo(api, url.repo_id)
        with upload.files(repo.repo_id) as files:
            changes = repo.changes(files)
            refusal = _refusal(repo, changes, public, overwrite)
            if refusal:
                raise UserError(refusal)
            with_retries(lambda: _commit(api, repo, files, changes.leftovers, upload.weights.step))
            pushed = _result(str(url), f"Pushed to the {_visibility(public)} repo", files, changes)
    if repo.is_private and public:
        with explaining_hub_errors(repo.repo_id, api.token, "The files are there, but the repo may still be private"):
            with_retries(lambda: api.update_repo_settings(repo.repo_id, private=False))
    return pushed


def _commit(api: Any, repo: RemoteRepo, files: Files, removed: list[str], step: int) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    deletions = [CommitOperationDelete(name) for name in removed]
    # With a parent, the Hub refuses the commit if somebody has changed the repo since it was looked at.
    api.create_commit(
        repo.repo_id, [*additions, *deletions], commit_message=COMMIT_TITLE.format(step=step), parent_commit=repo.commit
    )


def _dry_run(upload: Upload, repo_id: str, public: bool, overwrite: bool) -> Pushed:
    """Return what a push would do. This only reads from the Hub, and does without if it has no token or answer."""
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        api = client()
        with explaining_hub_errors(repo_id, api.token):
            if "/" not in repo_id:
                repo_id = f"{api.whoami(cache=True)['name']}/{repo_id}"
            try:
                repo = RemoteRepo(api, repo_id)
            except RepositoryNotFoundError:
                outcome = f"This would go to the new {_visibility(public)} repo"
            else:
                with upload.files(repo_id) as files:
                    changes = repo.changes(files)
                    return _dry_run_result(repo_id, _dry_run_outcome(repo, changes, public, overwrite), files, changes)
    except UserError:
        outcome = f"The Hub could not be asked about the repo. This would go, as {_visibility(public)}, to"
    with upload.files(repo_id) as files:
        return _dry_run_result(repo_id, outcome, files, Changes())


def _refusal(repo: RemoteRepo, changes: Changes, public: bool, overwrite: bool) -> str | None:
    """Return why the push must not go ahead, or None if it may."""
    if not repo.is_private and not public:
        return f"{repo.repo_id} exists and is public. {Remedy.PUSH_PUBLICLY}"
    if changes.conflicts and not overwrite:
        return (
            f"{repo.repo_id} has files of the same names that nbtrain did not write, or that were edited since:"
            f" {', '.join(changes.conflicts)}. {Remedy.OVERWRITE}"
        )
    return None


def _dry_run_outcome(repo: RemoteRepo, changes: Changes, public: bool, overwrite: bool) -> str:
    refusal = _refusal(repo, changes, public, overwrite)
    if refusal:
        return f"This would be refused: {refusal} The repo is"
    if repo.is_private and public:
        return "This would make all files, old ones too, public, with every earlier push's pictures, in the repo"
    return f"This would go to the {_visibility(public)} repo"


def _visibility(public: bool) -> str:
    return "public" if public else "private"


def _dry_run_result(repo_id: str, outcome: str, files: Files, changes: Changes) -> Pushed:
    from huggingface_hub import constants

    return _result(f"{constants.ENDPOINT}/{repo_id}", f"Nothing was sent. {outcome}", files, changes)


def _result(url: str, heading: str, files: Files, changes: Changes) -> Pushed:
    pushed = Pushed(url)
    pushed.heading = heading
    pushed.files = {name: _size(content) for name, content in files.items()}
    pushed.removed = changes.leftovers
    pushed.conflicts = changes.conflicts
    return pushed


def _size(content: Path | bytes) -> int:
    if isinstance(content, bytes):
        return len(content)
    return content.stat().st_size

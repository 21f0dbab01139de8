"""Push a run to the Hub: one commit of a listed set of files."""

from __future__ import annotations

import html
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.errors import UserError, listing
from nbtrain.core.job import Job
from nbtrain.models.header import copy_without
from nbtrain.models.hub_calls import persistently
from nbtrain.runs import card
from nbtrain.runs.gallery import Gallery, default_gallery
from nbtrain.runs.history import History
from nbtrain.runs.hub_access import SILENCE_SECONDS, client, explained
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record

TAGS_KEY, THUMBNAIL_KEY = "ss_tag_frequency", "modelspec.thumbnail"
_PARTS = "unet|vae|text_encoder(_2)?|tokenizer(_2)?|scheduler|safety_checker|feature_extractor"
_PUSH_PUBLICLY = "Push with public=True (--public), or choose another name."


@dataclass(frozen=True)
class Parcel:
    record: Record
    weights: Entry
    gallery: Gallery
    repo_id: str
    is_gallery_chosen: bool = False
    """Then no other picture goes along, not even as a thumbnail."""

    @property
    def step(self) -> int:
        return self.weights.step

    def files(self) -> dict[str, Path | bytes]:
        """Of the weights, only what the manifest lists."""
        gallery = {f"images/{index}.png": item for index, item in enumerate(self.gallery.items())}
        entry, weight_name = self.weights, None
        if entry.kind == "folder":
            names = [name.partition("/")[2] for name in entry.files]
        else:
            weight_name = f"{self.repo_id.rpartition('/')[2]}.safetensors"
            names = list(entry.renamed(weight_name).files)
        text = card.model_card(
            self.record, self.repo_id, weight_name, self.step, {name: prompt for name, (_, prompt) in gallery.items()}
        )
        return {
            **{name: entry.run / file for name, file in zip(names, entry.files, strict=True)},
            **{name: file for name, (file, _) in gallery.items()},
            "job.toml": card.shared_job(self.record).encode(),
            "README.md": text.encode(),
        }

    @contextmanager
    def packed(self) -> Iterator[dict[str, Path | bytes]]:
        """The files, with a copy of a LoRA that holds nothing of the captions."""
        prompts = ",".join(concept.prompt or "" for concept in Job(**self.record.job).all_concepts)
        has_captions = self.record.tags.keys() - set(map(str.strip, prompts.split(",")))  # prompts are on the card
        files, private = self.files(), [TAGS_KEY] * bool(has_captions) + [THUMBNAIL_KEY] * self.is_gallery_chosen
        with tempfile.TemporaryDirectory() as scratch:
            for name, file in files.items():
                if self.weights.kind == "lora" and file == self.weights.path:
                    files[name] = copy = Path(scratch, name)
                    copy_without(self.weights.path, copy, private)
            yield files

    def leftovers(self, there: list[str]) -> list[str]:
        """Of a repo's files, those that an earlier push wrote and this one does not."""
        name = re.escape(self.repo_id.rpartition("/")[2])
        ours = rf"images/\d\.png|{name}(\.diffusers)?\.safetensors|model_index\.json|({_PARTS})/[^/]+"
        return (
            sorted(filter(re.compile(ours).fullmatch, set(there) - self.files().keys())) if "job.toml" in there else []
        )


class Pushed(str):
    """The repo's URL. In a notebook it also shows the files and the gallery."""

    files: dict[str, int]
    gallery: Gallery
    removed: list[str]
    heading: str

    @property
    def url(self) -> str:
        return str(self)

    def describe(self) -> str:
        lines = [f"{name} ({size / 1e6:.2f} MB)" for name, size in self.files.items()]
        lines += [f"{name}: removed, as left from an earlier push" for name in self.removed]
        return listing(f"{self.heading} {self.url}", lines)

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
    """Push one step's weights, with the settings that it was trained with."""
    record = history.record_at(weights.step)
    shown = default_gallery(history.folders[0], record, weights.step) if gallery is None else gallery
    return push(Parcel(record, weights, shown, repo_id, gallery is not None), public, dry_run)


def push(parcel: Parcel, public: bool, dry_run: bool) -> Pushed:
    """A repo becomes public last of all, so that a push which fails shows nothing to anyone."""
    if dry_run:
        return _rehearse(parcel, public)
    api = client()
    with explained(parcel.repo_id, api.token):
        repo = persistently(lambda: api.create_repo(parcel.repo_id, private=True, exist_ok=True))
        parcel = replace(parcel, repo_id=repo.repo_id)
        private, there = _state(api, repo.repo_id)
        if not private and not public:
            raise UserError(f"{repo.repo_id} exists and is public. {_PUSH_PUBLICLY}")
        removed = parcel.leftovers(there)
        with parcel.packed() as files:
            persistently(lambda: _commit(api, parcel, files, removed))
    if private and public:
        with explained(parcel.repo_id, api.token, "The files are there, but the repo may still be private"):
            persistently(lambda: api.update_repo_settings(parcel.repo_id, private=False))
    return _pushed(str(repo), parcel, removed, f"Pushed to the {'public' if public else 'private'} repo")


def _commit(api: Any, parcel: Parcel, files: dict[str, Path | bytes], removed: list[str]) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    operations = [*(CommitOperationAdd(*file) for file in files.items()), *map(CommitOperationDelete, removed)]
    api.create_commit(parcel.repo_id, operations, commit_message=f"Upload step {parcel.step} with nbtrain")


def _rehearse(parcel: Parcel, public: bool) -> Pushed:
    """Only reads from the Hub, and does without if there is no token or no answer."""
    from huggingface_hub import constants
    from huggingface_hub.errors import RepositoryNotFoundError

    wanted, removed = "public" if public else "private", []
    fate = f"The Hub could not be asked about the repo. This would go, as {wanted}, to"
    with suppress(UserError):
        api = client()
        with explained(parcel.repo_id, api.token):
            if "/" not in parcel.repo_id:
                parcel = replace(parcel, repo_id=f"{api.whoami(cache=True)['name']}/{parcel.repo_id}")
            try:
                private, there = _state(api, parcel.repo_id)
            except RepositoryNotFoundError:
                fate = f"This would go to the new {wanted} repo"
            else:
                removed = parcel.leftovers(there)
                fate = {
                    (True, True): "This would make all files, old ones too, public in the repo",
                    (False, False): f"The repo is public, so this would be refused. {_PUSH_PUBLICLY} It is",
                }.get((private, public), f"This would go to the {wanted} repo")
    return _pushed(f"{constants.ENDPOINT}/{parcel.repo_id}", parcel, removed, f"Nothing was sent. {fate}")


def _pushed(url: str, parcel: Parcel, removed: list[str], heading: str) -> Pushed:
    pushed = Pushed(url)
    pushed.files = {
        name: len(content) if isinstance(content, bytes) else content.stat().st_size
        for name, content in parcel.files().items()
    }
    pushed.gallery, pushed.removed, pushed.heading = parcel.gallery, removed, heading
    return pushed


def _state(api: Any, repo_id: str) -> tuple[bool, list[str]]:
    """Whether the repo is private, and its files."""
    info = persistently(lambda: api.model_info(repo_id, timeout=SILENCE_SECONDS))
    return info.private is not False, [file.rfilename for file in info.siblings or []]

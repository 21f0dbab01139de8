"""Push a run to the Hub: one commit of a listed set of files. The token is only ever handed to the Hub client."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain.core import hosts, pictures
from nbtrain.core.errors import UserError, listing, summary
from nbtrain.core.secrets import holds_token
from nbtrain.models.downloads import is_connection_error
from nbtrain.runs import card
from nbtrain.runs.gallery import Gallery
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record

SILENCE_SECONDS = 60.0
_PARTS = "unet|vae|text_encoder(_2)?|tokenizer(_2)?|scheduler|safety_checker|feature_extractor"
_NEW_TOKEN = "Make a token with write access at https://huggingface.co/settings/tokens"
_PUSH_PUBLICLY = "Push with public=True (--public), or choose another name."
_HOW_TO_LOG_IN = "then run `hf auth login`, set HF_TOKEN, or on Colab and Kaggle add a secret called HF_TOKEN."


@dataclass(frozen=True)
class Parcel:
    record: Record
    weights: Entry
    gallery: Gallery
    repo_id: str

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


def checked_repo_id(repo_id: str | None) -> str:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    name = (repo_id or "").strip().removeprefix("https://huggingface.co/").strip("/")
    if holds_token(name) or (name.startswith("hf_") and "/" not in name and len(name) > 20):
        raise UserError(f"That looks like a token, not a repo's name. Give the repo as owner/name, {_HOW_TO_LOG_IN}")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(
            f'"{name}" is not a repo\'s name. Give it as owner/name, in letters, digits and dashes: "me/dog-lora".'
        ) from None
    return name


def check_write_access(repo_id: str) -> str:
    """Raise `UserError` unless the token may write to the repo, and else say whose it is."""
    repo_id, api = checked_repo_id(repo_id), _client()
    with _explained(repo_id, api.token):
        account = api.whoami(cache=True)
    name, token = account["name"], account.get("auth", {}).get("accessToken", {})
    owner = repo_id.rpartition("/")[0] or name
    writable = [name, *(org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
    scopes = (token.get("fineGrained") or {}).get("scoped")
    if token.get("role") == "read" or (
        scopes is not None and not any("repo.write" in scope["permissions"] for scope in scopes)
    ):
        raise UserError(
            f"The token of {name} is read-only, so it cannot push to {repo_id}. {_NEW_TOKEN}, {_HOW_TO_LOG_IN}"
        )
    if owner.lower() not in map(str.lower, writable):
        raise UserError(
            f"{name} cannot write to {owner}'s repos. Use {name}/{repo_id.rpartition('/')[2]}, or log in as {owner}."
        )
    return f"The result can be pushed to {repo_id}, as {name}."


def push(parcel: Parcel, public: bool, dry_run: bool) -> Pushed:
    """A repo becomes public last of all, so that a push which fails shows nothing to anyone."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    if dry_run:
        return _rehearse(parcel, public)
    api = _client()
    with _explained(parcel.repo_id, api.token):
        repo = api.create_repo(parcel.repo_id, private=True, exist_ok=True)
        parcel = replace(parcel, repo_id=repo.repo_id)
        private, there = _state(api, repo.repo_id)
        if not private and not public:
            raise UserError(f"{repo.repo_id} exists and is public. {_PUSH_PUBLICLY}")
        removed = parcel.leftovers(there)
        operations = [CommitOperationAdd(name, content) for name, content in parcel.files().items()]
        api.create_commit(
            repo.repo_id,
            [*operations, *map(CommitOperationDelete, removed)],
            commit_message=f"Upload step {parcel.step} with nbtrain",
        )
    if private and public:
        with _explained(parcel.repo_id, api.token, "The files are there, but the repo may still be private"):
            api.update_repo_settings(parcel.repo_id, private=False)
    return _pushed(str(repo), parcel, removed, f"Pushed to the {'public' if public else 'private'} repo")


def _rehearse(parcel: Parcel, public: bool) -> Pushed:
    """Only reads from the Hub, and does without if there is no token or no answer."""
    from huggingface_hub import constants
    from huggingface_hub.errors import RepositoryNotFoundError

    wanted, removed = "public" if public else "private", []
    fate = f"The Hub could not be asked about the repo. This would go, as {wanted}, to"
    with suppress(UserError):
        api = _client()
        with _explained(parcel.repo_id, api.token):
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
    info = api.model_info(repo_id, timeout=SILENCE_SECONDS)
    return info.private is not False, [file.rfilename for file in info.siblings or []]


def _client() -> Any:
    from huggingface_hub import HfApi

    token = hosts.hub_token()
    if not token:
        raise UserError(f"There is no Hugging Face token here. {_NEW_TOKEN}, {_HOW_TO_LOG_IN}")
    return HfApi(token=token)


@contextmanager
def _with_time_limit() -> Iterator[None]:
    """The Hub client would wait for ever. This limits silence, and not the length of an upload."""
    from huggingface_hub import get_session

    session = get_session()
    before = session.timeout
    if before.read is None:
        session.timeout = SILENCE_SECONDS
    try:
        yield
    finally:
        session.timeout = before


@contextmanager
def _explained(repo_id: str, token: str, outcome: str = "The run is safe") -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        with _with_time_limit():
            yield
    except UserError:
        raise
    except Exception as error:
        refusal = next((cause for cause in (error, error.__cause__) if isinstance(cause, HfHubHTTPError)), None)
        status = refusal.response.status_code if refusal else None
        if status == 401:
            message = f"The Hub does not accept this token. {_NEW_TOKEN}, {_HOW_TO_LOG_IN}"
        elif status == 403:
            message = (
                f"This token may not write to {repo_id}: it is read-only, or the owner is someone else. {_NEW_TOKEN},"
                f" {_HOW_TO_LOG_IN}"
            )
        elif status or is_connection_error(error):
            message = f"Reaching {repo_id} on the Hub failed ({summary(error)}). {outcome}: try again."
        else:
            raise
        raise UserError(message.replace(token, "...")) from None

"""Push a run to the Hub: one commit of a listed set of files. The token is only ever handed to the Hub client."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain.core import hosts, pictures
from nbtrain.core.errors import UserError, listing, summary
from nbtrain.core.run_folder import PREVIEWS, SAMPLES
from nbtrain.core.secrets import holds_token
from nbtrain.models.downloads import is_connection_error
from nbtrain.runs import card
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record

GALLERY_SIZE = 8
_NEW_TOKEN = "Make a token with write access at https://huggingface.co/settings/tokens"
_HOW_TO_LOG_IN = "then run `hf auth login`, set HF_TOKEN, or on Colab and Kaggle add a secret called HF_TOKEN."


@dataclass(frozen=True)
class Parcel:
    run: Path
    record: Record
    weights: Entry
    repo_id: str

    @property
    def step(self) -> int:
        return self.weights.step

    def gallery(self) -> dict[Path, str]:
        """This step's newest samples and their prompts; failing those, its previews. Never a flagged picture."""
        for folder in (SAMPLES, PREVIEWS):
            files = sorted((self.run / folder).glob(f"step-{self.step}-*.png"), key=lambda file: -file.stat().st_mtime)
            notes = ((file, pictures.notes(file)) for file in files if self.record.drew(file))
            sound = ((file, note["prompt"]) for file, note in notes if "prompt" in note and "fault" not in note)
            if chosen := sorted(itertools.islice(sound, GALLERY_SIZE)):
                return dict(chosen)
        return {}

    def files(self) -> dict[str, Path | bytes]:
        """Of the weights, only what the manifest lists."""
        gallery = {f"images/{index}.png": item for index, item in enumerate(self.gallery().items())}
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


class Pushed(str):
    """The repo's URL. In a notebook it also shows the files and the gallery."""

    files: dict[str, int]
    gallery: dict[Path, str]
    heading: str

    @property
    def url(self) -> str:
        return str(self)

    def describe(self) -> str:
        return listing(
            f"{self.heading} {self.url}", [f"{name} ({size / 1e6:.2f} MB)" for name, size in self.files.items()]
        )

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
    from huggingface_hub import CommitOperationAdd, constants

    url = f"{constants.ENDPOINT}/{parcel.repo_id}"
    if not dry_run:
        api = _client()
        with _explained(parcel.repo_id, api.token):
            repo = api.create_repo(parcel.repo_id, private=not public, exist_ok=True)
            url, parcel = str(repo), replace(parcel, repo_id=repo.repo_id)
            _require_visibility(api, repo.repo_id, public)
            additions = [CommitOperationAdd(name, content) for name, content in parcel.files().items()]
            api.create_commit(repo.repo_id, additions, commit_message=f"Upload step {parcel.step} with nbtrain")
    pushed = Pushed(url)
    pushed.files = {
        name: len(content) if isinstance(content, bytes) else content.stat().st_size
        for name, content in parcel.files().items()
    }
    pushed.gallery = parcel.gallery()
    pushed.heading = (
        f"{'Nothing was sent. This would go' if dry_run else 'Pushed'} to the {'public' if public else 'private'} repo"
    )
    return pushed


def _client() -> Any:
    from huggingface_hub import HfApi

    token = hosts.hub_token()
    if not token:
        raise UserError(f"There is no Hugging Face token here. {_NEW_TOKEN}, {_HOW_TO_LOG_IN}")
    return HfApi(token=token)


def _require_visibility(api: Any, repo_id: str, public: bool) -> None:
    """Creating a repo that exists leaves its visibility as it was."""
    from huggingface_hub.errors import HfHubHTTPError

    private = None
    with suppress(HfHubHTTPError):
        private = api.model_info(repo_id).private
    if private is False and not public:
        raise UserError(f"{repo_id} exists and is public. Push with public=True (--public), or choose another name.")
    if private and public:
        api.update_repo_settings(repo_id, private=False)


@contextmanager
def _explained(repo_id: str, token: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError

    try:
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
            message = (
                f"Reaching {repo_id} on the Hub failed ({summary(error)}). Nothing was committed, and the run is safe:"
                " try again."
            )
        else:
            raise
        raise UserError(message.replace(token, "...")) from None

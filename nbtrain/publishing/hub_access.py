"""Whether, and as whom, this machine may write to the Hub. The token is only ever handed to the Hub client."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbtrain.core import credentials, hosts
from nbtrain.core.errors import UserError, summary
from nbtrain.core.secrets import holds_token
from nbtrain.models import hub_calls
from nbtrain.models.patience import when_to_retry

SILENCE_SECONDS = 60.0


def checked_repo_id(repo_id: str | None) -> str:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    name = (repo_id or "").strip().removeprefix("https://huggingface.co/").strip("/")
    if holds_token(name) or (name.startswith("hf_") and "/" not in name and len(name) > 20):
        raise UserError(f"That looks like a token, not a repo's name. Give the repo as owner/name. {_new_token()}")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(
            f'"{name}" is not a repo\'s name. Give it as owner/name, in letters, digits and dashes: "me/dog-lora".'
        ) from None
    return name


def check_write_access(repo_id: str) -> str:
    """Raise `UserError` unless the token may write to the repo, and else say whose it is."""
    repo_id, api = checked_repo_id(repo_id), client()
    with explained(repo_id, api.token):
        account = hub_calls.persistently(lambda: api.whoami(cache=True))
        # The Hub allows few such questions, but the token's rights may have been changed since the last.
        if _refusal(account, repo_id) and (refusal := _refusal(hub_calls.persistently(api.whoami), repo_id)):
            raise UserError(refusal)
    return f"The result can be pushed to {repo_id}, as {account['name']}."


def client() -> Any:
    from huggingface_hub import HfApi

    token = credentials.hub_token(fresh=True)
    if not token:
        raise UserError(f"There is no Hugging Face token here. {_new_token()}")
    return HfApi(token=token)


@contextmanager
def explained(repo_id: str, token: str, outcome: str = "The run is safe") -> Iterator[None]:
    try:
        with _with_time_limit():
            yield
    except UserError:
        raise
    except Exception as error:
        status = hub_calls.status_of(error)
        if status == 401:
            message = f"The Hub does not accept this token. {_new_token()}"
        elif status == 403:
            message = (
                f"This token may not write to {repo_id}: it is read-only, it is for other repos, or the owner is"
                f" someone else. {_new_token()}"
            )
        elif status == 429:
            message = f"{hub_calls.RATE_LIMIT}. {outcome}. {when_to_retry(hub_calls.response_of(error).headers)}."
        elif status or hub_calls.is_connection_error(error) or hub_calls.is_xet_failure(error):
            message = f"Reaching {repo_id} on the Hub failed ({summary(error)}). {outcome}: try again."
            message += "" if status else f" {hosts.offline_advice()}"
        else:
            raise
        raise UserError(message.replace(token, "...")) from None


def _refusal(account: Any, repo_id: str) -> str | None:
    name, token = account["name"], account.get("auth", {}).get("accessToken", {})
    owner, _, repo = repo_id.rpartition("/")
    owner = owner or name
    writable = [name, *(org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
    scopes = (token.get("fineGrained") or {}).get("scoped")
    granted = [scope.get("entity") or {} for scope in scopes or [] if "repo.write" in scope["permissions"]]
    if token.get("role") == "read" or (scopes is not None and not granted):
        return f"The token of {name} is read-only, so it cannot push to {repo_id}. {_new_token()}"
    if owner.lower() not in map(str.lower, writable):
        return f"{name} cannot write to {owner}'s repos. Use {name}/{repo}, or log in as {owner}."
    if granted and not any(_covers(entity, owner, repo) for entity in granted):
        places = ", ".join(f"the {entity.get('type', 'repo')} {entity['name']}" for entity in granted[:3])
        return (
            f"The fine-grained token of {name} may write only to {places}, and not to {owner}/{repo}. Add that to its"
            " permissions at https://huggingface.co/settings/tokens, or choose another repo."
        )
    return None


def _covers(entity: dict[str, str], owner: str, repo: str) -> bool:
    if "name" not in entity:  # the push itself will tell
        return True
    is_model = entity.get("type", "model") == "model"
    return entity["name"].lower() in (owner.lower(), f"{owner}/{repo}".lower() if is_model else "")


def _new_token() -> str:
    how = credentials.how_to_give(credentials.HUB)
    return f"Make a token with write access at https://huggingface.co/settings/tokens. {how}"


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

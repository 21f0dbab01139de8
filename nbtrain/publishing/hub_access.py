"""Check whether, and as whom, this machine may write to the Hub. The token goes only to the Hub client."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbtrain.core import credentials, hosts
from nbtrain.core.errors import UserError, summary
from nbtrain.core.secrets import holds_token
from nbtrain.models import hub_calls
from nbtrain.models.retries import when_to_retry

TIMEOUT_SECONDS = 60.0


def checked_repo_id(repo_id: str | None) -> str:
    """Return a repo's id, given that or its URL. Raise `UserError` if it is not a valid one."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    name = (repo_id or "").strip().removeprefix("https://huggingface.co/").strip("/")
    if holds_token(name) or (name.startswith("hf_") and "/" not in name and len(name) > 20):
        raise UserError(f"That looks like a token, not a repo's name. Give the repo as owner/name. {_token_advice()}")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(
            f'"{name}" is not a repo\'s name. Give it as owner/name, in letters, digits and dashes: "me/dog-lora".',
            code="invalid_repo_name",
        ) from None
    return name


def check_write_access(repo_id: str) -> str:
    """Return a sentence that names the account which can push to the repo. Raise `UserError` if the token cannot."""
    repo_id = checked_repo_id(repo_id)
    api = client()
    with explaining_hub_errors(repo_id, api.token):
        # The Hub allows few whoami requests, so the cached answer is tried first.
        account = hub_calls.with_retries(lambda: api.whoami(cache=True))
        if _refusal(account, repo_id):
            # The token's permissions may have been changed since that answer.
            refusal = _refusal(hub_calls.with_retries(api.whoami), repo_id)
            if refusal:
                raise UserError(refusal, code="cannot_write")
    return f"The result can be pushed to {repo_id}, as {account['name']}."


def client() -> Any:
    """Return an `HfApi` with the user's current token. Raise `UserError` if there is no token."""
    from huggingface_hub import HfApi

    token = credentials.hub_token(fresh=True)
    if not token:
        raise UserError(f"There is no Hugging Face token here. {_token_advice()}", code="no_token")
    return HfApi(token=token)


@contextmanager
def explaining_hub_errors(repo_id: str, token: str, outcome: str = "The run is safe") -> Iterator[None]:
    """Give the block's Hub requests a timeout, and turn their failures into a `UserError` without the token.

    `outcome` tells the user what state a failure leaves things in.
    """
    try:
        with _with_timeout():
            yield
    except UserError:
        raise
    except Exception as error:
        status = hub_calls.status_of(error)
        if status == 401:
            code = "token_refused"
            message = f"The Hub does not accept this token. {_token_advice()}"
        elif status == 403:
            code = "cannot_write"
            message = (
                f"This token may not write to {repo_id}: it is read-only, it is for other repos, or the owner is"
                f" someone else. {_token_advice()}"
            )
        elif status == 429:
            code = "rate_limited"
            message = f"{hub_calls.RATE_LIMIT}. {outcome}. {when_to_retry(hub_calls.response_of(error).headers)}."
        elif status or hub_calls.is_connection_error(error) or hub_calls.is_xet_failure(error):
            code = "hub_request_failed"
            message = f"Reaching {repo_id} on the Hub failed ({summary(error)}). {outcome}: try again."
            if not status:
                message += f" {hosts.offline_advice()}"
        else:
            raise
        raise UserError(message.replace(token, "..."), code=code) from None


def _refusal(account: Any, repo_id: str) -> str | None:
    """Return why the account, as `whoami` describes it, cannot push to the repo, or None if it can."""
    name = account["name"]
    token = account.get("auth", {}).get("accessToken", {})
    owner, _, repo = repo_id.rpartition("/")
    owner = owner or name

    # Only a fine-grained token has scopes. Each grants permissions on one entity: a user, an organisation or a repo.
    scopes = (token.get("fineGrained") or {}).get("scoped")
    granted = []
    for scope in scopes or []:
        if "repo.write" in scope["permissions"]:
            granted.append(scope.get("entity") or {})
    if token.get("role") == "read" or (scopes is not None and not granted):
        return f"The token of {name} is read-only, so it cannot push to {repo_id}. {_token_advice()}"

    writable_owners = [name.lower()]
    for org in account.get("orgs", []):
        if org.get("roleInOrg") != "read":
            writable_owners.append(org["name"].lower())
    if owner.lower() not in writable_owners:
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
    name = entity["name"].lower()
    return name == owner.lower() or (is_model and name == f"{owner}/{repo}".lower())


def _token_advice() -> str:
    how = credentials.how_to_give(credentials.HUB)
    return f"Make a token with write access at https://huggingface.co/settings/tokens. {how}"


@contextmanager
def _with_timeout() -> Iterator[None]:
    """Give the Hub client a timeout, since it has none. This limits silence, and not the length of an upload."""
    from huggingface_hub import get_session

    session = get_session()
    before = session.timeout
    if before.read is None:
        session.timeout = TIMEOUT_SECONDS
    try:
        yield
    finally:
        session.timeout = before

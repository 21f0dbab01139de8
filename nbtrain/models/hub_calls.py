"""Call the Hub with retries, and turn its errors into messages that say what to do next."""

from __future__ import annotations

import errno
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from nbtrain.core import credentials, hosts
from nbtrain.core.bars import say
from nbtrain.core.errors import NbtrainError, UserError, summary
from nbtrain.core.secrets import without_tokens
from nbtrain.models.retries import RetryBudget, when_to_retry

Result = TypeVar("Result")
Token = str | bool | None
RATE_LIMIT = "The Hub is limiting the rate of requests from this machine (429)"
# Matched by name, since the client's HTTP library differs between its versions.
_CONNECTION_ERRORS = {"TransportError", "ConnectionError", "TimeoutError"}


def read(repo: str, call: Callable[[Token], Result], kind: str = "model", retry: bool = True) -> Result:
    """Return the result of a call that reads from a repo. Raise `UserError` for any failure that the user can fix.

    `call` is given the token to pass to the Hub client. `kind` is "model" or "data set", for the messages.
    """

    def attempt(token: Token) -> Result:
        if retry:
            return with_retries(lambda: call(token))
        return call(token)

    try:
        token = token_for_reading()
        try:
            return attempt(token)
        except Exception as error:
            if not _is_access_denied(error):
                raise
            # The secret may have been added, or corrected, since it was last read.
            fresh_token = token_for_reading(fresh=True)
            if fresh_token == token:
                raise
            return attempt(fresh_token)
    except NbtrainError:
        raise
    except Exception as error:
        explanation = _explanation(error, repo, kind)
        if explanation:
            code, message = explanation
            raise UserError(without_tokens(message), code=code) from None
        raise


def token_for_reading(fresh: bool = False) -> Token:
    """Return the `token` argument for the Hub client.

    On Colab and Kaggle this is the user's secret, or False, which keeps the client from asking Colab for it again.
    Elsewhere it is None, and the client finds the token by itself.
    """
    if hosts.on_colab() or hosts.on_kaggle():
        return credentials.hub_token(fresh) or False
    return None


def with_retries(call: Callable[[], Result]) -> Result:
    """Return the result of a call to the Hub client, waiting out any rate limit.

    If Xet, the client's faster way to move large files, fails, the call is made once more without it.
    `nbtrain.models.retries` explains why the client's own retries are not enough.
    """
    from huggingface_hub import constants

    budget = RetryBudget()
    original_setting = constants.HF_HUB_DISABLE_XET
    has_disabled_xet = False
    try:
        while True:
            try:
                return call()
            except Exception as error:
                if is_xet_failure(error) and not has_disabled_xet:
                    say(f"Xet failed ({without_tokens(summary(error))}). Trying again without it.")
                    constants.HF_HUB_DISABLE_XET = True
                    has_disabled_xet = True
                    continue
                if status_of(error) != 429:
                    raise
                if not budget.wait(RATE_LIMIT, response_of(error).headers):
                    raise
    finally:
        constants.HF_HUB_DISABLE_XET = original_setting


def response_of(error: BaseException) -> Any:
    """Return the Hub's HTTP response behind an error, or None if there was none."""
    from huggingface_hub.errors import HfHubHTTPError

    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError):
            return cause.response
    return None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, or None if the Hub did not answer."""
    response = response_of(error)
    if response is None:
        return None
    return int(response.status_code)


def is_xet_failure(error: BaseException) -> bool:
    """Return whether an error seems to come from Xet, whose errors have no class of their own."""
    if isinstance(error, NbtrainError) or getattr(error, "errno", None) == errno.ENOSPC:
        return False
    frames = traceback.extract_tb(error.__traceback__)
    return type(error) is RuntimeError or any("xet" in frame.name.split("_") for frame in frames)


def is_connection_error(error: BaseException) -> bool:
    """Return whether an error, or one of its causes, is a failed or timed-out connection."""
    for cause in _causes(error):
        class_names = {kind.__name__ for kind in type(cause).__mro__}
        if class_names & _CONNECTION_ERRORS:
            return True
    return False


def _is_access_denied(error: BaseException) -> bool:
    return status_of(error) in (401, 403, 404) or type(error).__name__ == "DatasetNotFoundError"


def _causes(error: BaseException | None) -> list[BaseException]:
    """Return the error, the error that it was raised from, and so on."""
    if not error:
        return []
    return [error, *_causes(error.__cause__)]


def _explanation(error: Exception, repo: str, kind: str) -> tuple[str, str] | None:
    """Return a code and a message that says what to do, or None for an error that is not a known one."""
    from huggingface_hub import errors

    page = f"https://huggingface.co/{repo}"
    if kind != "model":
        page = f"https://huggingface.co/datasets/{repo}"
    status = status_of(error)
    log_in = credentials.how_to_give(credentials.HUB)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in _causes(error))

    if caused_by(errors.GatedRepoError):
        return "gated_repo", f"{repo} is gated. Accept its licence at {page}, and give that account's token. {log_in}"
    if caused_by(errors.RevisionNotFoundError):
        return (
            "no_such_revision",
            f"{repo} has no such revision. Check `revision` against the branches and tags at {page}.",
        )
    if caused_by(errors.RemoteEntryNotFoundError):
        return "no_such_file", f"{repo} has no such file. Check its name at {page}."
    if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError) or status == 404:
        return "not_found", (
            f"{repo} was not found, on this machine or as a {kind} on the Hub. Check the spelling. If it is private,"
            f" it needs your token. {log_in}"
        )
    if status == 401:
        return (
            "token_refused",
            f"The Hub does not accept your token, so {repo} cannot be read. Make a new one. {log_in}",
        )
    if status == 403:
        return (
            "access_refused",
            f"The Hub refused access to {repo}. Check at {page} that your account and token may read it.",
        )
    if status == 429:
        message = f"{RATE_LIMIT}, so {repo} cannot be read. {when_to_retry(response_of(error).headers)}."
        if not credentials.hub_token():
            message += f" A token raises the limit. {log_in}"
        return "rate_limited", message
    if status:
        return "server_error", f"The Hub answered with the error {status} for {repo}. Try again in a few minutes."
    if caused_by(errors.LocalEntryNotFoundError) or is_connection_error(error):
        is_set_offline = caused_by(errors.OfflineModeIsEnabled)
        advice = "Unset HF_HUB_OFFLINE." if is_set_offline else hosts.offline_advice()
        return (
            "unreachable",
            f"{repo} is not in the cache, and the Hub cannot be reached. {advice} Or give a local path.",
        )
    if caused_by(OSError) or is_xet_failure(error):
        return "download_failed", (
            f"Downloading {repo} failed: {summary(error)}. Check the free disk space, and try again; HF_HOME moves the"
            " downloads."
        )
    return None

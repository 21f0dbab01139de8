"""Calls to the Hub: tried again where that can help, and with a next step for each way that they can fail."""

from __future__ import annotations

import errno
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from nbtrain.core import credentials, hosts
from nbtrain.core.bars import say
from nbtrain.core.errors import NbtrainError, UserError, summary
from nbtrain.core.secrets import without_tokens
from nbtrain.models.patience import Patience, when_to_retry

Result = TypeVar("Result")
Token = str | bool | None
RATE_LIMIT = "The Hub is limiting the rate of requests from this machine (429)"


def read(repo: str, call: Callable[[Token], Result], kind: str = "model", is_patient: bool = True) -> Result:
    """`call` is given the token to pass to the Hub client."""

    def attempt(token: Token) -> Result:
        return persistently(lambda: call(token)) if is_patient else call(token)

    with _explained(repo, kind):
        token = token_for_reading()
        try:
            return attempt(token)
        except Exception as error:
            # The secret may have been added, or corrected, since it was last read.
            if not _is_refusal(error) or (newer := token_for_reading(fresh=True)) == token:
                raise
            return attempt(newer)


def token_for_reading(fresh: bool = False) -> Token:
    """None leaves it to the client. False keeps the client from asking Colab again."""
    return (credentials.hub_token(fresh) or False) if hosts.on_colab() or hosts.on_kaggle() else None


def persistently(call: Callable[[], Result]) -> Result:
    """Wait out a rate limit, and try once more without Xet, the client's faster way to move large files."""
    from huggingface_hub import constants

    patience, setting, has_dropped_xet = Patience(), constants.HF_HUB_DISABLE_XET, False
    try:
        while True:
            try:
                return call()
            except Exception as error:
                response = response_of(error)
                if is_xet_failure(error) and not has_dropped_xet:
                    say(f"Xet failed ({without_tokens(summary(error))}). Trying again without it.")
                    constants.HF_HUB_DISABLE_XET = has_dropped_xet = True
                elif status_of(error) != 429 or not patience.wait(RATE_LIMIT, response.headers):
                    raise
    finally:
        constants.HF_HUB_DISABLE_XET = setting


def response_of(error: BaseException) -> Any:
    from huggingface_hub.errors import HfHubHTTPError

    return next((cause.response for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def status_of(error: BaseException) -> int | None:
    response = response_of(error)
    return None if response is None else int(response.status_code)


def is_xet_failure(error: BaseException) -> bool:
    """Xet's errors have no class of their own."""
    if isinstance(error, NbtrainError) or getattr(error, "errno", None) == errno.ENOSPC:
        return False
    frames = traceback.extract_tb(error.__traceback__)
    return type(error) is RuntimeError or any("xet" in frame.name.split("_") for frame in frames)


def is_connection_error(error: BaseException) -> bool:
    # By name, since the client's HTTP library differs between its versions.
    return any(
        kind.__name__ in ("TransportError", "ConnectionError", "TimeoutError")
        for cause in _causes(error)
        for kind in type(cause).__mro__
    )


def _is_refusal(error: BaseException) -> bool:
    return status_of(error) in (401, 403, 404) or type(error).__name__ == "DatasetNotFoundError"


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error else []


@contextmanager
def _explained(repo: str, kind: str) -> Iterator[None]:
    try:
        yield
    except NbtrainError:
        raise
    except Exception as error:
        if message := _explanation(error, repo, kind):
            raise UserError(without_tokens(message)) from None
        raise


def _explanation(error: Exception, repo: str, kind: str) -> str | None:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{repo}" if kind == "model" else f"https://huggingface.co/datasets/{repo}"
    status, log_in = status_of(error), credentials.how_to_give(credentials.HUB)

    def saw(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in _causes(error))

    if saw(errors.GatedRepoError):
        return f"{repo} is gated. Accept its licence at {page}, and give that account's token. {log_in}"
    if saw(errors.RevisionNotFoundError):
        return f"{repo} has no such revision. Check `revision` against the branches and tags at {page}."
    if saw(errors.RemoteEntryNotFoundError):
        return f"{repo} has no such file. Check its name at {page}."
    if saw(errors.RepositoryNotFoundError, errors.HFValidationError) or status == 404:
        return (
            f"{repo} was not found, on this machine or as a {kind} on the Hub. Check the spelling. If it is private,"
            f" it needs your token. {log_in}"
        )
    if status == 401:
        return f"The Hub does not accept your token, so {repo} cannot be read. Make a new one. {log_in}"
    if status == 403:
        return f"The Hub refused access to {repo}. Check at {page} that your account and token may read it."
    if status == 429:
        higher = "" if credentials.hub_token() else f" A token raises the limit. {log_in}"
        return f"{RATE_LIMIT}, so {repo} cannot be read. {when_to_retry(response_of(error).headers)}.{higher}"
    if status:
        return f"The Hub answered with the error {status} for {repo}. Try again in a few minutes."
    if saw(errors.LocalEntryNotFoundError) or is_connection_error(error):
        online = "Unset HF_HUB_OFFLINE." if saw(errors.OfflineModeIsEnabled) else hosts.offline_advice()
        return f"{repo} is not in the cache, and the Hub cannot be reached. {online} Or give a local path."
    if saw(OSError) or is_xet_failure(error):
        return (
            f"Downloading {repo} failed: {summary(error)}. Check the free disk space, and try again; HF_HOME moves the"
            " downloads."
        )
    return None

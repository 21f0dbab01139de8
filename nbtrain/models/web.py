"""Make HTTP requests to sites other than the Hub.

A token is sent only to its own host, and never along a redirect to another.
"""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from nbtrain.core import credentials, hosts
from nbtrain.core.errors import UserError
from nbtrain.models.retries import RetryBudget, when_to_retry

CIVITAI_TOKEN = "CIVITAI_TOKEN"
DOWNLOADS_DISABLED = "The creator of {} has turned its downloads off on Civitai. Choose another model or version."
TIMEOUT_SECONDS = 30.0
_MAX_REDIRECTS = 10
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
_LOGIN_PATHS = ("/login", "/log-in", "/signin", "/sign-in")
# A host and an optional port, with no user name or backslash: "example.com:8080", "[::1]".
_PLAIN_NETLOC = re.compile(r"[\w.:\[\]-]+")
# A character that cannot be in a secret's name, such as the dot of "example.com".
_NOT_IN_A_NAME = re.compile(r"\W")


class UnreachableError(UserError):
    """The site could not be reached, or the connection broke."""


class Origin(NamedTuple):
    """The parts of a URL that identify a server."""

    scheme: str
    host: str
    port: int


def civitai_endpoint() -> str:
    """Return Civitai's address, or that of the mirror in `CIVITAI_ENDPOINT`."""
    return os.environ.get("CIVITAI_ENDPOINT", "https://civitai.com").rstrip("/")


def origin(url: str) -> Origin:
    """Return the server that a URL points to. Raise `UserError` for a link that must not be followed."""
    try:
        parts = urlsplit(url)
        host = parts.hostname
        port = parts.port
    except ValueError:
        host = None
    # With a name or a backslash before the host, URL parsers disagree about which host is meant.
    if not host or not _PLAIN_NETLOC.fullmatch(parts.netloc):
        raise UserError(f"{shown(url)} is not a link that can be followed. Copy it again.", code="invalid_link")
    if parts.scheme == "https":
        return Origin("https", host, port or 443)
    if parts.scheme == "http" and host in _LOOPBACK_HOSTS:
        return Origin("http", host, port or 80)
    raise UserError(
        f"{shown(url)} is not an https link. Give one, or download the file and give its path.", code="not_https"
    )


def shown(url: str) -> str:
    """Return the URL without its fragment and its query, which may be a signature that grants access."""
    return url.partition("#")[0].partition("?")[0]


def secret_name(url: str) -> str:
    """Return the name of the secret that holds a site's token, such as `TOKEN_FOR_EXAMPLE_COM`.

    The name follows from the host, so that no shared job can have a secret sent anywhere else.
    """
    if origin(url) == origin(civitai_endpoint()):
        return CIVITAI_TOKEN
    # A dash is doubled so that a-b.example and a.b.example get different names.
    host = origin(url).host.replace("-", "__")
    return "TOKEN_FOR_" + _NOT_IN_A_NAME.sub("_", host).upper()


def get(url: str, headers: dict[str, str] | None = None) -> Any:
    """Return a streaming response with the status 200, 206 or 416.

    A busy server is asked again. Any other failure raises `UserError`.
    """
    import requests

    name = secret_name(url)
    host = origin(url).host
    budget = RetryBudget()
    token = credentials.secret(name)
    while True:
        try:
            response = _follow_redirects(url, headers or {}, token)
        except requests.exceptions.SSLError:
            raise UserError(f"The certificate of {host} cannot be trusted. Check the link, and any proxy.") from None
        except requests.RequestException:
            raise UnreachableError(
                f"{host} cannot be reached. {hosts.offline_advice()} Or download the file, and give its path.",
                code="unreachable",
            ) from None

        status = response.status_code
        if urlsplit(response.url).path.removesuffix("/").endswith(_LOGIN_PATHS):
            status = 401
        if status in (200, 206, 416):
            return response
        if status in (401, 403) and name == CIVITAI_TOKEN:
            _raise_if_withheld(response, url)
        response.close()

        if status in (401, 403):
            # The secret may have been added, or corrected, since it was last read.
            fresh_token = credentials.secret(name, fresh=True)
            if fresh_token != token:
                token = fresh_token
                continue
        if status in _RETRY_STATUSES and budget.wait(f"{host} is busy ({status})", response.headers):
            continue
        code, message = _explanation(url, status, response.headers, has_token=bool(token))
        raise UserError(message, code=code)


def early_access(label: str, deadline: object) -> UserError:
    """Return the error for a file that Civitai gives only to those who have paid for it."""
    wait = ""
    if deadline:
        wait = f"wait until {str(deadline)[:10]}, "
    return UserError(
        f"{label} is in Early Access on Civitai, so only those who have bought it can download it. Choose an earlier"
        f" version, {wait}or buy access on its page and give that account's token as {CIVITAI_TOKEN}.",
        code="early_access",
    )


def _raise_if_withheld(response: Any, url: str) -> None:
    """Raise `UserError` if Civitai's refusal is about the file, so that no other token would help."""
    try:
        answer = dict(response.json())
    except (ValueError, TypeError, OSError):
        return
    if answer.get("error") == "Early Access":
        raise early_access(shown(url), answer.get("deadline"))
    if "disabled downloads" in str(answer.get("message")):
        raise UserError(DOWNLOADS_DISABLED.format(shown(url)), code="downloads_disabled")


def _follow_redirects(url: str, headers: dict[str, str], token: str | None) -> Any:
    """Send a GET request and follow its redirects, checking each new URL before anything is sent to it."""
    import requests

    token_origin = origin(url)

    def add_token(request: Any) -> Any:
        if token and origin(request.url) == token_origin:
            request.headers["Authorization"] = f"Bearer {token}"
        return request

    for _ in range(_MAX_REDIRECTS):
        response = requests.get(
            url,
            headers={"User-Agent": "nbtrain", "Accept-Encoding": "identity", **headers},
            auth=add_token,
            stream=True,
            allow_redirects=False,
            timeout=TIMEOUT_SECONDS,
            verify=os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True,
        )
        if not response.is_redirect:
            return response
        response.close()
        url = urljoin(url, response.headers["Location"])
        origin(url)  # raises for a link that must not be followed
    raise UserError(f"{shown(url)} redirects without end. Download the file in a browser, and give its path.")


def _explanation(url: str, status: int, headers: Any, has_token: bool) -> tuple[str, str]:
    """Return a code and a message for a response that is an error."""
    name = secret_name(url)
    host = origin(url).host
    where = ""
    if name == CIVITAI_TOKEN:
        where = f" at {civitai_endpoint()}/user/account"
    if status in (401, 403) and has_token:
        return "token_refused", (
            f"{host} refused {name} for {shown(url)} ({status}). Check that the token is current, and that its account"
            f" may download this file; or make a new one{where}."
        )
    if status in (401, 403):
        return (
            "needs_token",
            f"{host} wants a login for {shown(url)}. Make a token{where}. {credentials.how_to_give(name)}",
        )
    if status in (404, 410):
        return "not_found", f"{shown(url)} was not found. Open it in a browser, and copy the link again."
    if status == 429:
        return (
            "rate_limited",
            f"{host} is limiting the rate of requests from this machine (429). {when_to_retry(headers)}.",
        )
    return (
        "server_error",
        f"{host} answered with the error {status} for {shown(url)}. Try again later, or give the file's path.",
    )

"""Requests to sites other than the Hub. Each token goes to its own host, and never along a redirect to another."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import urljoin, urlsplit

from nbtrain.core import credentials, hosts
from nbtrain.core.errors import UserError
from nbtrain.models.patience import Patience, when_to_retry

CIVITAI_TOKEN = "CIVITAI_TOKEN"
SILENCE_SECONDS = 30.0
_MOST_REDIRECTS = 10
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
_BUSY = (408, 429, 500, 502, 503, 504)


def civitai_endpoint() -> str:
    return os.environ.get("CIVITAI_ENDPOINT", "https://civitai.com").rstrip("/")


def origin(url: str) -> tuple[str, str, int]:
    """Raises `UserError` for a link that must not be followed."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    # With a name or a backslash before the host, URL parsers disagree about which host is meant.
    if not host or not re.fullmatch(r"[\w.:\[\]-]+", parts.netloc):
        raise UserError(f"{shown(url)} is not a link that can be followed. Copy it again.")
    if parts.scheme != "https" and not (parts.scheme == "http" and host in _THIS_MACHINE):
        raise UserError(f"{shown(url)} is not an https link. Give one, or download the file and give its path.")
    return parts.scheme, host, port or (443 if parts.scheme == "https" else 80)


def shown(url: str) -> str:
    """Without the query, which may be a signature that grants access."""
    return re.split(r"[?#]", url)[0]


def secret_name(url: str) -> str:
    """It follows from the host, so that no shared job can have a secret sent anywhere else."""
    if origin(url) == origin(civitai_endpoint()):
        return CIVITAI_TOKEN
    return "TOKEN_FOR_" + re.sub(r"\W", "_", origin(url)[1].replace("-", "__")).upper()


def get(url: str, headers: dict[str, str] | None = None) -> Any:
    """A response to stream from: 200, 206 or 416. Anything else is tried again, or explained."""
    import requests

    name, host, patience = secret_name(url), origin(url)[1], Patience()
    token = credentials.secret(name)
    while True:
        try:
            response = _follow(url, headers or {}, token)
        except requests.exceptions.SSLError:
            raise UserError(f"The certificate of {host} cannot be trusted. Check the link, and any proxy.") from None
        except requests.RequestException:
            raise UnreachableError(
                f"{host} cannot be reached. {hosts.offline_advice()} Or download the file, and give its path."
            ) from None
        status = 401 if _is_login_page(response) else response.status_code
        if status in (200, 206, 416):
            return response
        response.close()
        if status in (401, 403) and (newer := credentials.secret(name, fresh=True)) != token:
            token = newer
        elif status not in _BUSY or not patience.wait(f"{host} is busy ({status})", response.headers):
            raise UserError(_explanation(url, status, response.headers, has_token=bool(token)))


class UnreachableError(UserError):
    pass


def _follow(url: str, headers: dict[str, str], token: str | None) -> Any:
    import requests

    home = origin(url)

    def sign(request: Any) -> Any:
        if token and origin(request.url) == home:
            request.headers["Authorization"] = f"Bearer {token}"
        return request

    for _ in range(_MOST_REDIRECTS):
        response = requests.get(
            url,
            headers={"User-Agent": "nbtrain", "Accept-Encoding": "identity", **headers},
            auth=sign,
            stream=True,
            allow_redirects=False,
            timeout=SILENCE_SECONDS,
            verify=os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True,
        )
        if not response.is_redirect:
            return response
        response.close()
        origin(url := urljoin(url, response.headers["Location"]))
    raise UserError(f"{shown(url)} redirects without end. Download the file in a browser, and give its path.")


def _is_login_page(response: Any) -> bool:
    return re.search(r"/(log|sign)-?in/?$", urlsplit(response.url).path) is not None


def _explanation(url: str, status: int, headers: Any, has_token: bool) -> str:
    name, host = secret_name(url), origin(url)[1]
    where = f" at {civitai_endpoint()}/user/account" if name == CIVITAI_TOKEN else ""
    if status in (401, 403) and has_token:
        return (
            f"{host} refused {name} for {shown(url)} ({status}). Check that the token is current, and that its account"
            f" may download this file; or make a new one{where}."
        )
    if status in (401, 403):
        return f"{host} wants a login for {shown(url)}. Make a token{where}. {credentials.how_to_give(name)}"
    if status in (404, 410):
        return f"{shown(url)} was not found. Open it in a browser, and copy the link again."
    if status == 429:
        return f"{host} is limiting the rate of requests from this machine (429). {when_to_retry(headers)}."
    return f"{host} answered with the error {status} for {shown(url)}. Try again later, or give the file's path."

"""Describe a model's file behind a link from its first bytes, download it resumably, and verify it."""

from __future__ import annotations

import base64
import re
import time
from contextlib import suppress
from dataclasses import asdict, replace
from email.message import Message
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urldefrag, urlsplit

from filelock import FileLock

from nbtrain.core.bars import Bar
from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, digest, file_digest, read_json, remove, write_json
from nbtrain.models import civitai, web
from nbtrain.models.base import Link
from nbtrain.models.header import Header, header_bytes, parse_header, read_header
from nbtrain.models.retries import RetryBudget

_FRESH_SECONDS = 600  # how long a lookup is reused, since the form asks again at every change
_CHUNK_BYTES = 2**20
# A SHA-256 hash as 64 hexadecimal digits: "9f86d081...0f00a08".
_HEX_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
# The base64 hash in a Repr-Digest or Digest header: "sha-256=:n4bQgYhM...8AoI=:".
_BASE64_SHA256 = re.compile(r"sha-256=:?([A-Za-z0-9+/]{43}=)")


def look_up(url: str, version: str | None, setting: str) -> tuple[Link, Header]:
    """Return the file that a link stands for, and its header. `setting` is the one that holds the link.

    The answer is cached, so a file that has been downloaded needs no network. A link that means "the newest version"
    still asks the site, if that can be reached.
    """
    lookup_file = _lookup_file(url, version, setting)
    downloaded = None
    with suppress(OSError, ValueError, KeyError, TypeError):  # there is no usable earlier lookup
        stored = read_json(lookup_file)
        link = Link(**stored["link"])
        is_fresh = time.time() - lookup_file.stat().st_mtime < _FRESH_SECONDS
        if file_of(link).is_file():
            downloaded = (link, read_header(file_of(link)))
            follows_newest = link.version and not version and civitai.means_newest(url)
            if is_fresh or not follows_newest:
                return downloaded
        elif is_fresh:
            return link, Header(**stored["header"])

    try:
        link = _resolve(url, version, setting)
        if downloaded and downloaded[0].version == link.version:
            link, header = downloaded
        else:
            link, header = _probe(link)
    except UserError:
        if downloaded:
            return downloaded
        raise
    # Also under the version that was found, since a resumed run asks for that one.
    for known_as in {version, link.version}:
        write_json(_lookup_file(url, known_as, setting), {"link": asdict(link), "header": asdict(header)})
    return link, header


def home() -> Path:
    """Return the cache folder for files that come from links."""
    return cache_folder() / "downloads"


def file_of(link: Link) -> Path:
    """Return the path that a link's file has in the cache, once it is downloaded."""
    if link.sha256:
        key = digest(link.sha256)
    elif link.validator:
        # Without the query, since a signed link is renewed with another one.
        key = digest([web.shown(link.url), link.validator, link.size])
    else:
        key = digest([link.url, link.validator, link.size])
    return home() / key / "model.safetensors"


def download(link: Link) -> Path:
    """Download and verify a link's file, unless it is in the cache, and return its path."""
    file = file_of(link)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    with FileLock(file.with_suffix(".lock")):
        if not _is_complete(file):
            if not (link.sha256 or link.validator):  # nothing would tell whether the two parts belong together
                remove(partial)
            _download_rest(link, partial)
            _verify(link, partial)
            partial.replace(file)
    return file


def _lookup_file(url: str, version: str | None, setting: str) -> Path:
    return home() / f"{digest(url, version, setting)}.json"


def _resolve(url: str, version: str | None, setting: str) -> Link:
    """Return the file's own URL and expected hash. A hash after the link's #sha256= overrides Civitai's."""
    address, fragment = urldefrag(url)
    sha256 = None
    if fragment.lower().startswith("sha256="):
        sha256 = fragment.partition("=")[2]
        if not _HEX_SHA256.fullmatch(sha256):
            raise UserError(
                f"After #sha256=, {web.shown(url)} needs 64 hexadecimal digits. Copy the hash again.",
                code="invalid_hash",
            )
    if not civitai.is_civitai(url):
        return Link(address, "", sha256)
    link = civitai.resolve(url, version, setting)
    return replace(link, sha256=sha256 or link.sha256)


def _probe(link: Link) -> tuple[Link, Header]:
    """Read the start of the file. Return the link, completed from the HTTP headers, and the safetensors header."""
    from urllib3.exceptions import HTTPError

    label = link.name or web.shown(link.url)
    with web.get(link.url) as response:

        def read(count: int) -> bytes:
            if count == 0:
                return b""
            return response.raw.read(count, decode_content=True)

        try:
            start = header_bytes(read)
        except HTTPError:
            raise web.UnreachableError(f"The connection broke while reading {label}. Try again.") from None
    # A safetensors file can also begin with "<", as the lowest byte of its header's length.
    if start.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"<") and start[8:9] != b"{":
        raise UserError(
            f"{label} is a web page, not a file. Give the link that the page's download button has.", code="web_page"
        )

    http_headers = response.headers
    size = _content_length(http_headers)
    header = parse_header(start, label, size)
    sha256 = link.sha256 or _published_hash(http_headers)
    validator = http_headers.get("ETag")
    if validator is None or validator.startswith("W/"):  # If-Range does not accept a weak ETag
        validator = http_headers.get("Last-Modified")
    completed = replace(
        link,
        name=link.name or _file_name(link.url, http_headers),
        sha256=sha256.lower() if sha256 else None,
        size=size or header.size,
        validator=validator,
    )
    return completed, header


def _content_length(headers: Any) -> int | None:
    """Return the file's size, or None if the response does not state it or is compressed."""
    length = headers.get("Content-Length", "")
    if headers.get("Content-Encoding") or not length.isdecimal():
        return None
    return int(length)


def _published_hash(headers: Any) -> str | None:
    encoded = _BASE64_SHA256.search(headers.get("Repr-Digest") or headers.get("Digest", ""))
    if encoded:
        return base64.b64decode(encoded[1]).hex()
    checksum = headers.get("X-Checksum-Sha256", "")
    if _HEX_SHA256.fullmatch(checksum):
        return checksum
    return None


def _file_name(url: str, headers: Any) -> str:
    """Return the name to show for the file. The server chooses it, so it is never used as a path."""
    message = Message()
    message["Content-Disposition"] = headers.get("Content-Disposition", "")
    path = message.get_filename() or unquote(urlsplit(url).path)
    name = path.replace("\\", "/").rpartition("/")[2]
    return name or "model.safetensors"


def _is_complete(file: Path) -> bool:
    try:
        return bool(read_header(file))
    except (OSError, UserError):
        return False


def _download_rest(link: Link, partial: Path) -> None:
    """Download the rest of the file, retrying for as long as attempts get further than any before them."""
    import requests

    partial.touch()
    furthest = partial.stat().st_size
    budget = RetryBudget()
    with Bar(desc=link.name[:40], total=link.size, initial=furthest, unit="B", unit_scale=True, mininterval=1) as bar:
        while partial.stat().st_size < link.size:
            try:
                _download_once(link, partial, bar)
            except (requests.RequestException, web.UnreachableError):
                pass  # whether to retry depends on the progress, below
            except OSError as error:
                raise UserError(
                    f"Downloading {link.name} failed: {error.strerror}. Free some room, or move the cache with"
                    " NBTRAIN_CACHE. What has arrived is kept."
                ) from None
            size = partial.stat().st_size
            if size > furthest:
                furthest = size
                budget = RetryBudget()
            elif not budget.wait(f"The connection for {link.name} broke"):
                raise UserError(
                    f"Downloading {link.name} stopped at {size:,} of {link.size:,} bytes, since the connection keeps"
                    " breaking. Run the job again to go on.",
                    code="download_interrupted",
                )


def _download_once(link: Link, partial: Path, bar: Bar) -> None:
    """Ask for the missing bytes and append them. Start again from the beginning if the server sends anything else."""
    offset = partial.stat().st_size
    headers = {}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if link.validator and not link.sha256:
            headers["If-Range"] = link.validator

    with web.get(link.url, headers) as response, partial.open("rb+") as file:
        content_range = response.headers.get("Content-Range", "")
        if response.status_code == 206 and content_range.startswith(f"bytes {offset}-"):
            file.seek(offset)
            file.truncate()
        else:
            file.truncate(0)
            if response.status_code != 200:
                return
        bar.update(file.tell() - bar.n)
        for chunk in response.iter_content(_CHUNK_BYTES):
            file.write(chunk)
            bar.update(len(chunk))
            if file.tell() > link.size:
                break


def _verify(link: Link, partial: Path) -> None:
    """Raise `UserError` if the download is not the expected file, after deleting it and the link's cached lookups."""
    if link.sha256:
        is_valid = file_digest(partial) == link.sha256
        fault = "does not match its published SHA-256 hash"
        code = "wrong_hash"
    else:
        is_valid = partial.stat().st_size == link.size and _is_complete(partial)
        fault = "changed while it was downloaded"
        code = "download_changed"
    if is_valid:
        return

    remove(partial)
    for lookup_file in list(home().glob("*.json")):
        if _url_in(lookup_file) == link.url:
            remove(lookup_file)
    raise UserError(
        f"{link.name} {fault}, so it was deleted. Run the job again; if this repeats, the site's copy is not the"
        " one that it describes.",
        code=code,
    )


def _url_in(lookup_file: Path) -> str | None:
    try:
        return read_json(lookup_file)["link"]["url"]
    except (OSError, ValueError, KeyError, TypeError):
        return None

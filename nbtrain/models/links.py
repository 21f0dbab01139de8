"""A safetensors file behind a link: described from its first bytes, downloaded resumably, and checked."""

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
from nbtrain.models.patience import Patience

_FRESH_SECONDS = 600  # the form asks again at every change
_PIECE = 2**20


def look_up(url: str, version: str | None, setting: str) -> tuple[Link, Header]:
    """Once the file is here, this needs no network. A link that means "the newest" still asks, if it can."""
    note, here = _note(url, version, setting), None
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = read_json(note)
        link, is_fresh = Link(**stored["link"]), time.time() - note.stat().st_mtime < _FRESH_SECONDS
        here = (link, read_header(file_of(link))) if file_of(link).is_file() else None
        if here and not (link.version and not version and civitai.means_newest(url)):
            return here
        if is_fresh:
            return here or (link, Header(**stored["header"]))
    try:
        stated = _plain(url)
        found = civitai.resolve(url, version, setting) if civitai.is_civitai(url) else stated
        link, header = (
            here
            if here and here[0].version == found.version
            else _probe(replace(found, sha256=stated.sha256 or found.sha256))
        )
    except UserError:
        if here:
            return here
        raise
    for known_as in {version, link.version}:
        write_json(_note(url, known_as, setting), {"link": asdict(link), "header": asdict(header)})
    return link, header


def home() -> Path:
    return cache_folder() / "downloads"


def file_of(link: Link) -> Path:
    # A signed link is renewed with another query.
    address = web.shown(link.url) if link.validator else link.url
    return home() / digest(link.sha256 or [address, link.validator, link.size]) / "model.safetensors"


def download(link: Link) -> Path:
    file = file_of(link)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    with FileLock(file.with_suffix(".lock")):
        if not _is_whole(file):
            if not (link.sha256 or link.validator):  # nothing would tell whether the two parts belong together
                remove(partial)
            _complete(link, partial)
            _verify(link, partial)
            partial.replace(file)
    return file


def _note(url: str, version: str | None, setting: str) -> Path:
    return home() / f"{digest(url, version, setting)}.json"


def _plain(url: str) -> Link:
    address, fragment = urldefrag(url)
    stated = re.fullmatch(r"sha256=(.*)", fragment, re.IGNORECASE)
    if stated and not re.fullmatch(r"[0-9a-fA-F]{64}", stated[1]):
        raise UserError(f"After #sha256=, {web.shown(url)} needs 64 hexadecimal digits. Copy the hash again.")
    return Link(address, "", stated and stated[1])


def _probe(link: Link) -> tuple[Link, Header]:
    from urllib3.exceptions import HTTPError

    label = link.name or web.shown(link.url)
    with web.get(link.url) as response:
        try:
            start = header_bytes(lambda count: response.raw.read(count, decode_content=True) if count else b"")
        except HTTPError:
            raise web.UnreachableError(f"The connection broke while reading {label}. Try again.") from None
    if start.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"<") and start[8:9] != b"{":
        raise UserError(f"{label} is a web page, not a file. Give the link that the page's download button has.")
    headers = response.headers
    length = "" if headers.get("Content-Encoding") else headers.get("Content-Length", "")
    header = parse_header(start, label, int(length) if length.isdecimal() else None)
    tag, sha256 = headers.get("ETag", "W/"), link.sha256 or _published_hash(headers)
    found = {
        "name": link.name or _file_name(link.url, headers),
        "sha256": sha256 and sha256.lower(),
        "size": int(length) if length.isdecimal() else header.size,
        "validator": headers.get("Last-Modified") if tag.startswith("W/") else tag,
    }
    return replace(link, **found), header


def _published_hash(headers: Any) -> str | None:
    if stated := re.search(r"sha-256=:?([A-Za-z0-9+/]{43}=)", headers.get("Repr-Digest") or headers.get("Digest", "")):
        return base64.b64decode(stated[1]).hex()
    stated = re.fullmatch(r"[0-9a-fA-F]{64}", headers.get("X-Checksum-Sha256", ""))
    return stated[0] if stated else None


def _file_name(url: str, headers: Any) -> str:
    """Only ever shown. It names nothing on the disk."""
    message = Message()
    message["Content-Disposition"] = headers.get("Content-Disposition", "")
    return re.split(r"[/\\]", message.get_filename() or unquote(urlsplit(url).path))[-1] or "model.safetensors"


def _is_whole(file: Path) -> bool:
    try:
        return bool(read_header(file))
    except (OSError, UserError):
        return False


def _complete(link: Link, partial: Path) -> None:
    """Go on for as long as each try gets further than any before it."""
    import requests

    partial.touch()
    furthest, patience = partial.stat().st_size, Patience()
    with Bar(desc=link.name[:40], total=link.size, initial=furthest, unit="B", unit_scale=True, mininterval=1) as bar:
        while partial.stat().st_size < link.size:
            try:
                _receive(link, partial, bar)
            except (requests.RequestException, web.UnreachableError):
                pass
            except OSError as error:
                raise UserError(
                    f"Downloading {link.name} failed: {error.strerror}. Free some room, or move the cache with"
                    " NBTRAIN_CACHE. What has arrived is kept."
                ) from None
            if (size := partial.stat().st_size) > furthest:
                furthest, patience = size, Patience()
            elif not patience.wait(f"The connection for {link.name} broke"):
                raise UserError(
                    f"Downloading {link.name} stopped at {size:,} of {link.size:,} bytes, since the connection keeps"
                    " breaking. Run the job again to go on."
                )


def _receive(link: Link, partial: Path, bar: Bar) -> None:
    done = partial.stat().st_size
    wanted = {"Range": f"bytes={done}-"} | ({"If-Range": link.validator} if link.validator and not link.sha256 else {})
    with web.get(link.url, wanted if done else {}) as response, partial.open("rb+") as file:
        continues = response.status_code == 206 and response.headers.get("Content-Range", "").startswith(
            f"bytes {done}-"
        )
        file.truncate(file.seek(done if continues else 0))
        if not continues and response.status_code != 200:
            return
        bar.update(file.tell() - bar.n)
        for piece in response.iter_content(_PIECE):
            bar.update(file.write(piece))
            if file.tell() > link.size:
                break


def _verify(link: Link, partial: Path) -> None:
    if link.sha256:
        fault = "" if file_digest(partial) == link.sha256 else "does not match its published SHA-256 hash"
    else:
        fault = "" if partial.stat().st_size == link.size and _is_whole(partial) else "changed while it was downloaded"
    if fault:
        for stale in (partial, *(note for note in home().glob("*.json") if _is_about(note, link))):
            remove(stale)
        raise UserError(
            f"{link.name} {fault}, so it was deleted. Run the job again; if this repeats, the site's copy is not the"
            " one that it describes."
        )


def _is_about(note: Path, link: Link) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(read_json(note)["link"]["url"] == link.url)
    return False

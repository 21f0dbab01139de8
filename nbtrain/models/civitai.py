"""Turn a link to Civitai into one file and its hash, through the site's API."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from nbtrain.core.errors import UserError
from nbtrain.models import web
from nbtrain.models.base import Link

_HOSTS = re.compile(r"(www\.)?civitai\.(com|green|red)")
_VERSION = re.compile(r"/(?:api/download/models|(?:api/v1/)?model-versions)/(\d+)/?")
_MODEL = re.compile(r"/(?:api/v1/)?models/(\d+)(?:/.*)?")
_FILE_TYPES = {"model": ("Model", "Pruned Model"), "vae": ("VAE",)}


def is_civitai(url: str) -> bool:
    return bool(_HOSTS.fullmatch(web.origin(url)[1])) or web.origin(url) == web.origin(web.civitai_endpoint())


def means_newest(url: str) -> bool:
    return bool(_MODEL.fullmatch(urlsplit(url).path)) and "modelVersionId=" not in url


def resolve(url: str, version: str | None, setting: str) -> Link:
    """A link without a version means the model's newest. `setting` is "model" or "vae"."""
    try:
        return _resolve(url, version, setting)
    except (KeyError, IndexError, TypeError, AttributeError):
        raise UserError(
            f"Civitai's answer for {web.shown(url)} lists no file. Download it in a browser, and give its path."
        ) from None


def _resolve(url: str, version: str | None, setting: str) -> Link:
    path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
    version = version or query.get("modelVersionId") or ((found := _VERSION.fullmatch(path)) and found[1]) or None
    if version is None and (model := _MODEL.fullmatch(path)):
        version = str(_ask(f"models/{model[1]}")["modelVersions"][0]["id"])
    if version is None:
        raise UserError(f"{web.shown(url)} is not a model's page on Civitai. Copy that, or its download link.")
    if not version.isdecimal():
        raise UserError(f"A Civitai version is a number, not {version!r}. Check the link and `revision`.")
    about = _ask(f"model-versions/{version}")
    file = _chosen_file(about, query, setting)
    address = file["downloadUrl"]
    if not urlsplit(address).query:  # it would follow the account's preferences, and not match the hash
        address += "?" + urlencode({name: value for name, value in _traits(file).items() if value and name != "fileId"})
    page = f"https://civitai.com/models/{int(about['modelId'])}?modelVersionId={version}"
    return Link(address, str(file["name"]), (file.get("hashes") or {}).get("SHA256"), version=version, page=page)


def _chosen_file(about: Any, query: dict[str, str], setting: str) -> Any:
    """The one that the link asks for, or else the smallest that loses nothing."""
    title, kind = f"{about['model']['name']} ({about['name']})", about["model"].get("type", "Checkpoint")
    if setting == "model" and kind != "Checkpoint":
        fix = "Give its base as model" + (", and download this one for init_lora." if "lo" in kind.lower() else ".")
        raise UserError(f"{title} is a {kind.replace('LORA', 'LoRA')} on Civitai, not a base model. {fix}")
    types = _FILE_TYPES[setting] + (_FILE_TYPES["model"] if kind == "VAE" else ())
    files = [file for file in about.get("files") or [] if file.get("type", "Model") in types]
    if not files:
        raise UserError(f"{title} has no {setting} file on Civitai; it may be archived. Choose another version.")
    safe = [file for file in files if file["name"].lower().endswith(".safetensors")]
    if not safe:
        raise UserError(
            f"{title} comes only as {files[0]['name']}, and opening that can run code. Choose a version with a"
            " .safetensors file."
        )

    def rank(file: Any) -> tuple[object, ...]:
        traits = _traits(file)
        misses = [name in query and query[name] != traits[name] for name in ("fileId", "fp", "size")]
        return *misses, traits["fp"] not in ("fp16", "bf16"), traits["size"] != "pruned", not file.get("primary")

    return min(safe, key=rank)


def _traits(file: Any) -> dict[str, str | None]:
    """In the words of a download link's query."""
    stated = {name: (file.get("metadata") or {}).get(name) for name in ("format", "size", "fp")}
    return {"fileId": str(file.get("id")), "type": file.get("type"), **stated}


def _ask(path: str) -> Any:
    import requests

    with web.get(f"{web.civitai_endpoint()}/api/v1/{path}") as response:
        try:
            return response.json()
        except requests.RequestException:
            raise UserError(
                "Civitai did not answer with data; it may be down, or closed to this region. Try again later, or"
                " download the file and give its path."
            ) from None

"""Turn a link to Civitai into one file and its hash, through the site's API."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from nbtrain.core import credentials
from nbtrain.core.errors import UserError
from nbtrain.models import web
from nbtrain.models.base import Link
from nbtrain.models.header import SUFFIXES

# Civitai's domains, such as "www.civitai.com".
_HOSTS = re.compile(r"(www\.)?civitai\.(com|green|red)")
# A path that names a version, such as "/api/download/models/456" or "/model-versions/456".
_VERSION = re.compile(r"/(?:api/download/models|(?:api/v1/)?model-versions)/(\d+)/?")
# A path that names a model, such as "/models/123/a-name".
_MODEL = re.compile(r"/(?:api/v1/)?models/(\d+)(?:/.*)?")
_MODEL_FILES = ("Model", "Pruned Model", "Diffusion Model", "UNet")
_FILE_TYPES = {
    "model": _MODEL_FILES,
    "vae": ("VAE",),
    "text_encoder": ("Text Encoder",),
    "training_adapter": ("Model",),
}


def is_civitai(url: str) -> bool:
    """Return whether a link points to Civitai, or to the mirror in `CIVITAI_ENDPOINT`."""
    origin = web.origin(url)
    return bool(_HOSTS.fullmatch(origin.host)) or origin == web.origin(web.civitai_endpoint())


def means_newest(url: str) -> bool:
    """Return whether a link is a model's page without a version, and so means the newest one."""
    return bool(_MODEL.fullmatch(urlsplit(url).path)) and "modelVersionId=" not in url


def resolve(url: str, version: str | None, setting: str) -> Link:
    """Return the file that a Civitai link stands for.

    `version` overrides the link's own. `setting` is the job's setting that holds the link.
    """
    query = dict(parse_qsl(urlsplit(url).query))
    try:
        version = version or query.get("modelVersionId") or _version_from_path(url)
        if not version.isdecimal():
            raise UserError(f"A Civitai version is a number, not {version!r}. Check the link and `revision`.")
        info = _get_json(f"model-versions/{version}")
        file = _choose_file(info, query, setting)
        # Whoever has bought access downloads with their token. Without one, Civitai would only ask for a login.
        paid = info.get("paidAccess")
        if paid and not credentials.secret(web.CIVITAI_TOKEN, fresh=True):
            raise web.early_access(str(file["name"]), paid.get("endsAt"))
        download_url = _download_url(file)
        page = f"https://civitai.com/models/{int(info['modelId'])}?modelVersionId={version}"
        hashes = file.get("hashes") or {}
        return Link(download_url, str(file["name"]), hashes.get("SHA256"), version=version, page=page)
    except (KeyError, IndexError, TypeError, AttributeError):
        raise UserError(
            f"Civitai's answer for {web.shown(url)} lists no file. Download it in a browser, and give its path."
        ) from None


def _version_from_path(url: str) -> str:
    """Return the version that the link's path names, or the newest version of the model that it names."""
    path = urlsplit(url).path
    version = _VERSION.fullmatch(path)
    if version:
        return version[1]
    model = _MODEL.fullmatch(path)
    if model:
        versions = _get_json(f"models/{model[1]}")["modelVersions"]
        return str(versions[0]["id"])
    raise UserError(
        f"{web.shown(url)} is not a model's page on Civitai. Copy that, or its download link.", code="not_a_model_page"
    )


def _choose_file(info: Any, query: dict[str, str], setting: str) -> Any:
    """Return the version's file that the query asks for, preferring one that is pruned and in half precision."""
    title = f"{info['model']['name']} ({info['name']})"
    kind = info["model"].get("type", "Checkpoint")
    if setting == "model" and kind != "Checkpoint":
        advice = "Give its base as model"
        if "lo" in kind.lower():  # LORA or LoCon
            advice += ", and download this one for init_lora"
        raise UserError(
            f"{title} is a {kind.replace('LORA', 'LoRA')} on Civitai, not a base model. {advice}.",
            code="not_a_base_model",
        )

    if info.get("usageControl", "Download") != "Download":
        raise UserError(web.DOWNLOADS_DISABLED.format(title), code="downloads_disabled")

    types = _FILE_TYPES[setting]
    if kind == "VAE":  # a VAE with a page of its own is that page's "Model"
        types += _FILE_TYPES["model"]
    files = [file for file in info.get("files") or [] if file.get("type", "Model") in types]
    if not files:
        raise UserError(
            f"{title} has no {setting} file on Civitai; it may be archived. Choose another version.",
            code="no_file_on_civitai",
        )
    safe = [file for file in files if file["name"].lower().endswith(SUFFIXES)]
    if not safe:
        raise UserError(
            f"{title} comes only as {files[0]['name']}, and opening that can run code. Choose a version with a"
            " .safetensors file.",
            code="pickled_file",
        )

    def merits(file: Any) -> list[bool]:
        """Return what speaks for a file, with the most important first."""
        values = _query_values(file)
        as_asked = [name not in query or query[name] == values[name] for name in ("fileId", "fp", "size")]
        is_half = values["fp"] in ("fp16", "bf16")
        is_pruned = values["size"] == "pruned"
        return [*as_asked, is_half, is_pruned, bool(file.get("primary"))]

    return max(safe, key=merits)


def _download_url(file: Any) -> str:
    url = file["downloadUrl"]
    if urlsplit(url).query:
        return url
    # Without a query, Civitai follows the account's preferences, and may send a file that does not match the hash.
    query = {name: value for name, value in _query_values(file).items() if value and name != "fileId"}
    return url + "?" + urlencode(query)


def _query_values(file: Any) -> dict[str, str | None]:
    """Return a file's properties under the names that a download link's query uses."""
    metadata = file.get("metadata") or {}
    return {
        "fileId": str(file.get("id")),
        "type": file.get("type"),
        "format": metadata.get("format"),
        "size": metadata.get("size"),
        "fp": metadata.get("fp"),
    }


def _get_json(path: str) -> Any:
    import requests

    with web.get(f"{web.civitai_endpoint()}/api/v1/{path}") as response:
        try:
            return response.json()
        except requests.RequestException:
            raise UserError(
                "Civitai did not answer with data; it may be down, or closed to this region. Try again later, or"
                " download the file and give its path."
            ) from None

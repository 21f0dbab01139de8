"""Check installed versions against nbtrain's own requirements, without importing anything."""

from __future__ import annotations

import functools
from importlib import metadata

from packaging.requirements import Requirement

from nbtrain.core.errors import UserError, listing

REPORTED = (
    "nbtrain",
    "torch",
    "diffusers",
    "transformers",
    "peft",
    "accelerate",
    "huggingface_hub",
    "safetensors",
    "bitsandbytes",
    "xformers",
    "torchvision",
    "torchao",
    "datasets",
    "pillow",
    "numpy",
    "ipywidgets",
)
_ESSENTIAL = (
    "torch",
    "diffusers",
    "transformers",
    "accelerate",
    "huggingface-hub",
    "safetensors",
    "tokenizers",
)


def installed(package: str) -> str | None:
    """Return the package's installed version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def clashes() -> list[str]:
    """Return a line for each pair of packages that do not go together, with the command that fixes it."""
    versions = {package: installed(package) for package in ("nbtrain", *_ESSENTIAL)}
    lines = []
    for owner in ("nbtrain", "diffusers", "transformers", "accelerate"):
        if not versions[owner]:
            continue
        for name, requirement in _essential_requirements(owner, versions[owner]):
            version = versions[name]
            if version is not None and requirement.specifier.contains(version, prereleases=True):
                continue
            wanted = f"{name}{requirement.specifier}"
            fix = f'pip install -U {owner} "{name}"'
            if owner == "nbtrain":
                fix = f'pip install -U "{wanted}"'
            lines.append(f"{owner} needs {wanted}, but {version or 'none'} is installed. Run: {fix}")
    return lines


def require_supported() -> None:
    """Raise `UserError` if the installed versions of essential packages do not go together."""
    lines = clashes()
    if lines:
        raise UserError(listing("Some installed packages do not go together:", lines), code="incompatible_packages")


@functools.cache
def _essential_requirements(owner: str, version: str) -> list[tuple[str, Requirement]]:
    """Return what a package requires of the essential ones, by their names. `version` only keys the cache."""
    found = []
    for text in metadata.requires(owner) or []:
        requirement = Requirement(text)
        name = requirement.name.lower().replace("_", "-")
        if name not in _ESSENTIAL:
            continue
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        found.append((name, requirement))
    return found

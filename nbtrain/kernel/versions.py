"""Check installed versions against nbtrain's own requirements, without importing anything."""

from __future__ import annotations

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
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def clashes() -> list[str]:
    """Each line names a pair of packages that do not go together, and the command that mends it."""
    found = []
    for owner in ("nbtrain", "diffusers", "transformers", "accelerate"):
        for need in map(Requirement, (metadata.requires(owner) or []) if installed(owner) else []):
            name = need.name.lower().replace("_", "-")
            if name not in _ESSENTIAL or (need.marker and not need.marker.evaluate({"extra": ""})):
                continue
            have = installed(name)
            if have is None or not need.specifier.contains(have, prereleases=True):
                fix = (
                    f'pip install -U "{name}{need.specifier}"'
                    if owner == "nbtrain"
                    else f'pip install -U {owner} "{name}"'
                )
                found.append(f"{owner} needs {name}{need.specifier}, but {have or 'none'} is installed. Run: {fix}")
    return found


def require_supported() -> None:
    if found := clashes():
        raise UserError(listing("Some installed packages do not go together:", found))

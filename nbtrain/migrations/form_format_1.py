"""Bring a project's form.json from format 1 to format 2. The values are that release's, and must never change."""

from __future__ import annotations

from typing import Any

_CLASSIC_STEPS = {"style": 1000, "captioned": 1500}


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the form with the values that its kind implied written out, so that its job stays the same."""
    settings = _without_reading(stored.get("settings", {}))
    kind = stored.get("kind", "subject")
    implied: dict[str, Any] = {}
    if kind in _CLASSIC_STEPS:
        implied["flip"] = True
        if not _is_fast(settings):
            implied["rank"] = 16
            if "epochs" not in settings:
                implied["steps"] = _CLASSIC_STEPS[kind]
    if kind in ("subject", "style"):
        implied["trigger"] = "none"  # the name went into the prompt alone
    arguments = stored.get("arguments")
    if arguments:
        arguments = _without_reading(arguments)
    # A photo's own caption may be read differently in format 2, which must not pass for a rewritten caption file.
    marks = {file: mark | {"caption": ""} for file, mark in stored.get("marks", {}).items()}
    return stored | {
        "format": 2,
        "settings": implied | settings,
        "arguments": arguments,
        "marks": marks,
        "uploaded_names": list(stored.get("uploads", {}).values()),
        "trained_places": _places(settings),
    }


def _places(settings: dict[str, Any]) -> list[str]:
    """Return the places of pictures that the settings name. Format 1 took an attempt's copy for any of them."""
    concepts = settings.get("concepts")
    owners = [settings]
    if isinstance(concepts, list):
        owners += [concept for concept in concepts if isinstance(concept, dict)]
    places = []
    for owner in owners:
        for name in ("images", "class_images", "masks", "sources"):
            if isinstance(owner.get(name), str):
                places.append(owner[name])
    return places


def _without_reading(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "reading"}


def _is_fast(settings: dict[str, Any]) -> bool:
    recipe = str(settings.get("recipe")).strip().lower()
    method = str(settings.get("method")).strip().lower()
    return recipe == "fast" and method != "full"

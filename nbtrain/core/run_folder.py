"""The names that nbtrain uses inside a run's folder."""

RECORD = "run.json"
LOG = "log.jsonl"
MODEL_CAPTIONS = "model-captions.json"
"""In a project, its attempts share one beside them."""
SCORES = "scores.json"
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest"
PREVIEWS = "previews"
SAMPLES = "samples"
SET_ASIDE = "set-aside"
CLASS_IMAGES = "class-images"
KEPT_PHOTOS = "kept-photos"
SPARE_PREFIX = "nbtrain-"
"""Goes before the last two, where the user's own pictures have that name."""

FIXED_FOLDERS = (CHECKPOINTS, MANIFEST, PREVIEWS, SAMPLES, SET_ASIDE)
FOLDERS = (*FIXED_FOLDERS, *(prefix + name for name in (CLASS_IMAGES, KEPT_PHOTOS) for prefix in ("", SPARE_PREFIX)))

FORM = "form.json"
"""Beside a run's folder, it makes that an attempt of a project."""

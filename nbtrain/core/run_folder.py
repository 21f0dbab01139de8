"""The names that nbtrain uses inside a run's folder."""

RECORD = "run.json"
LOG = "log.jsonl"
MODEL_CAPTIONS = "model-captions.json"
"""In a project, this file lies beside the runs, which share it."""
SCORES = "scores.json"
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest"
PREVIEWS = "previews"
SAMPLES = "samples"
SET_ASIDE = "set-aside"
CLASS_IMAGES = "class-images"
KEPT_PHOTOS = "kept-photos"
SPARE_PREFIX = "nbtrain-"
"""The prefix for CLASS_IMAGES and KEPT_PHOTOS if the user already has a folder of that name."""

FIXED_FOLDERS = (CHECKPOINTS, MANIFEST, PREVIEWS, SAMPLES, SET_ASIDE)
FOLDERS = (*FIXED_FOLDERS, CLASS_IMAGES, SPARE_PREFIX + CLASS_IMAGES, KEPT_PHOTOS, SPARE_PREFIX + KEPT_PHOTOS)

FORM = "form.json"
"""A run belongs to a project if this file lies beside its folder."""

"""Build a trainer's table of names, which says what becomes of each option that its translator does not read."""

from __future__ import annotations

from nbtrain.settings.other_names import Fate, Meaning, dropped_meanings

Names = dict[str, Meaning]

# Reasons for dropping an option, which several trainers share.
OWN_FILES = "nbtrain keeps its own logs, caches and workers"
OWN_LAYOUT = "nbtrain chooses the file's layout and metadata; see run.export()"
OWN_NOISE = "the base model's own noise schedule is used"
OWN_SAMPLING = "previews go by steps, with the job's own sampler; see preview_every"
OWN_SAVING = "checkpoints go by steps and minutes; see checkpoint_every"
ONE_LOSS = "the loss is the squared error, which only min_snr_gamma weighs"
ONLY_FLIPS = "photos are only ever mirrored; see flip"
PLAIN_ADAPTER = "nbtrain's adapters have no dropout, and no further decomposition"


def table(renamed: dict[str, str], planned: str, dropped: dict[str, str]) -> Names:
    """Return a table from lists of names that are separated by spaces.

    The keys of `renamed` are nbtrain's settings, and those of `dropped` are reasons. In `dropped`, "name=value" gives
    a value at which the option changes nothing, so that it is not reported.
    """
    names = dict.fromkeys(planned.split(), Meaning(Fate.PLANNED))
    for setting, listed in renamed.items():
        names |= dict.fromkeys(listed.split(), Meaning(Fate.RENAMED, setting))
    return names | dropped_meanings(dropped)

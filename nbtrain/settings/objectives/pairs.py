"""The objective that teaches an edit or a restoration from pairs of before and after pictures."""

from __future__ import annotations

from collections.abc import Iterator

from nbtrain.core.default_sources import DIFFUSERS_PAIRS, PRACTICE, Default, from_source
from nbtrain.core.families.spec import FamilySpec
from nbtrain.settings.objectives.spec import Settings

# InstructPix2Pix's guidance relies on these.
WITH_SOURCE_CHANNELS = from_source(DIFFUSERS_PAIRS, caption_dropout=0.05, source_dropout=0.05)
FOR_THE_WHOLE_MODEL = {
    **from_source(DIFFUSERS_PAIRS, learning_rate=5e-5),
    **from_source("ai-toolkit's example configs", steps=2000),
    **from_source("hollowstrawberry's notebook for SD1.5", batch_size=2),
    **from_source("TheLastBen's full fine-tune", lr_schedule="linear"),
}
_FOR_THE_WHOLE_PRACTICE_MODEL = from_source(
    PRACTICE, steps=1000, batch_size=4, learning_rate=2e-3, stratified_timesteps=True, checkpoint_every=250
)
_MOST_HELD_OUT = 8
_FEWEST_TO_HOLD_OUT = 5


def names_sources(value: object) -> bool:
    """Return whether this value of the setting `sources` says that the pictures come with their sources."""
    return bool(value) and str(value).lower() != "off"


def degradations(settings: Settings) -> list[str]:
    """Return those of "blur", "noise" and "jpeg" that the settings turn on."""
    return [name for name in ("blur", "noise", "jpeg") if settings[f"degrade_{name}"]]


class PairsSpec:
    """The objective of a job whose sources are given as `sources`, or made from its pictures by `degrade`."""

    name = "pairs"
    noun = "pair"
    has_subject = False
    takes_source = True
    has_right_answers = True
    hub_task = "image-to-image"

    def is_chosen(self, settings: Settings) -> bool:
        """Return whether `degrade` or `sources` is set."""
        return bool(settings.get("degrade")) or names_sources(settings.get("sources"))

    def defaults(self, settings: Settings, family: FamilySpec | None, is_practice: bool) -> dict[str, Default]:
        """Return the values for pairs. A model that takes its source as tokens keeps its usual ones."""
        takes_channels = family is not None and family.source_as == "channels"
        if not (takes_channels or is_practice):
            return {}
        chosen = dict(WITH_SOURCE_CHANNELS)
        is_whole = settings.get("method") == "full"
        if is_whole:
            chosen |= FOR_THE_WHOLE_MODEL
        if is_whole and is_practice:
            chosen |= _FOR_THE_WHOLE_PRACTICE_MODEL
        if is_whole or settings.get("degrade"):
            chosen["guidance"] = Default(1.0, "none, since guidance moves a picture away from its source")
        return chosen

    def conflicts(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """Yield the settings that leave the sources in doubt, or that would need pictures without one."""
        has_sources = names_sources(settings["sources"])
        several = settings["sources"]
        if isinstance(several, tuple) and (len(set(several)) < len(several) or {"auto", "off"} & set(several)):
            yield "sources", "Several sources each need a name of their own: a folder, a column or an ending"
        if has_sources and settings["degrade"]:
            yield "sources", "sources and degrade both say where the before pictures come from. Give only one"
        if settings["degrade"] == 1 and not degradations(settings):
            yield (
                "degrade",
                "degrade = 1 alone changes nothing. Raise it, or add degrade_blur, degrade_noise or degrade_jpeg",
            )
        if any(dict(owner)["class_prompt"] for owner in (settings, *settings["concepts"])):
            yield (
                "class_prompt",
                "class_prompt does not go with pairs: a class image has no source to be made from. Leave it out",
            )
        if has_sources and settings["concepts"]:
            yield (
                "concepts",
                "concepts does not go with sources, which are paired with images alone. Use subfolders of images",
            )

    def optimizer(self, usual: str, is_practice: bool) -> str:
        """Return plain AdamW for the practice model, where the 8-bit update would take half of each step's time."""
        if usual == "adamw8bit" and is_practice:
            return "adamw"
        return usual

    def instruction(self, settings: Settings) -> str | None:
        """Return the caption for a pair that has none."""
        if settings["degrade"]:
            return "restore the picture"
        return "edit the picture"

    def held_out_count(self, wanted: int | None, examples: int) -> int:
        """Return the number `wanted`, or else a tenth of the pairs: at most 8, and none of fewer than 5."""
        if wanted is not None:
            return wanted
        if examples < _FEWEST_TO_HOLD_OUT:
            return 0
        return min(_MOST_HELD_OUT, max(1, examples // 10))

    def form_kind(self, settings: Settings) -> str | None:
        """Return "restore" if the sources are made by degrading, and otherwise "edit"."""
        if settings["degrade"]:
            return "restore"
        return "edit"

    def card_text(self, settings: Settings, resolution: int) -> str | None:
        """Return what the model learned, and the size of source that it needs."""
        learned = "It learned from pairs of before and after pictures"
        if settings["degrade"]:
            undone = degradations(settings)
            if settings["degrade"] > 1:
                undone.insert(0, f"{settings['degrade']:g}x shrinking")
            learned = f"It learned to undo {', '.join(undone)}"
        return f"{learned}. Give it a source picture, scaled to the size of the result: about {resolution} px."

"""`TrainingSet`: the photos that a job trains on, with their final captions, and all that was noticed about them."""

from __future__ import annotations

import difflib
import functools
import posixpath
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from nbtrain.core.errors import UserError, listing
from nbtrain.core.findings import Finding, Findings, Level, at_level
from nbtrain.core.text import counted, fold
from nbtrain.data.captions.model_captions import OF_ANOTHER_RUN
from nbtrain.data.final_captions import Chosen, choose
from nbtrain.data.photos import STRAY_SOURCE, Photo
from nbtrain.data.scan import Scan, ScannedPhoto
from nbtrain.data.sources import PhotoReader
from nbtrain.data.tokens import cut_off_remarks
from nbtrain.models.base import Base
from nbtrain.settings import pairs
from nbtrain.settings.job import Job

_MOST_MATCHED_LOOSELY = 20
_CUT_OFF = "caption_cut_off"
_MAY_BRING_CAPTIONS = ("caption_column_in_doubt", "kohya_folders_in_doubt", "table_outside")


@dataclass(frozen=True)
class Item:
    """One of the job's photos, whether or not it can be used and is excluded."""

    scanned: ScannedPhoto
    edit: str
    """Its entry in the job's `captions`."""
    chosen: Chosen
    photo: Photo | None
    findings: tuple[Finding, ...]

    @property
    def name(self) -> str:
        return self.scanned.name

    @property
    def caption(self) -> str:
        """Its captions as they are written, one on each line."""
        return "\n".join(self.chosen.texts)


@dataclass(frozen=True)
class TrainingSet:
    job: Job
    reader: PhotoReader
    items: tuple[Item, ...]
    """Those that are not excluded."""
    excluded_items: tuple[Item, ...]
    class_images: dict[str, list[Photo]]
    """The user's own, by class prompt."""
    findings: tuple[Finding, ...]
    is_whole: bool
    """False if one of the job's places could not be listed."""
    pending: int = 0
    """The photos that have yet to be decoded. Only the form leaves any, and shows the others meanwhile."""

    @functools.cached_property
    def photos(self) -> list[Photo]:
        return [item.photo for item in self.items if item.photo]

    @functools.cached_property
    def errors(self) -> list[Finding]:
        return at_level(self.findings, Level.ERROR)

    @property
    def triggers(self) -> list[str]:
        return list(dict.fromkeys(photo.trigger for photo in self.photos if photo.trigger))

    @property
    def photos_in_epoch(self) -> int:
        """The photos with their repeats, or 0 if there are none. Held-out pairs are taken off at the mean."""
        if not self.photos:
            return 0
        total = sum(photo.repeats for photo in self.photos)
        held_out = pairs.held_out_count(self.job.held_out, len(self.photos)) if self.job.has_pairs else 0
        return max(1, total - total * held_out // len(self.photos))

    def findings_with_tokenizer(self, base: Base) -> list[Finding]:
        """Return the findings, with the captions measured again by the tokenizer of a base that has been fetched."""
        findings = Findings(finding for finding in self.findings if finding.code != _CUT_OFF)
        remark_on = functools.cache(cut_off_remarks(base, self.job))
        for item in self.items:
            if item.photo:
                _warn_if_cut_off(item.name, item.photo, remark_on, findings)
        return findings

    def require_usable(self) -> None:
        """Raise `UserError` with every problem at once, if there are any."""
        if not self.errors:
            return
        if len(self.errors) == 1 and not self.errors[0].file:
            raise UserError(self.errors[0].message, self.errors)
        # A misspelt name leaves a picture without a source, and a source without a picture.
        strays = [finding for finding in self.findings if finding.code == STRAY_SOURCE]
        lines = sorted(finding.as_sentence() for finding in self.errors + strays)
        raise UserError(listing(f"{counted(len(lines), 'problem')} with the photos:", lines), self.errors)


def training_set(job: Job, scan: Scan, may_be_gone: Collection[str] = ()) -> TrainingSet:
    """Apply the job's `captions` and `excluded` to a scan. The names in `may_be_gone` need not match a photo."""
    excluded = set(job.excluded)
    findings = Findings(scan.findings)
    used, left_out = [], []
    for scanned in scan.photos:
        item = _item(job, scan, scanned)
        if scanned.is_among(excluded):
            left_out.append(item)
            findings.skip("excluded", scanned.entry.file, "excluded")
            continue
        used.append(item)
        findings += item.findings
        if scanned.duplicate_of and not scanned.duplicate_of.is_among(excluded):
            findings.warn("duplicate", item.name, f"is a duplicate of {scanned.duplicate_of.name}")
    if scan.is_whole:
        _check_names("excluded", job.excluded, scan, may_be_gone, findings)
        _check_names("captions", job.captions, scan, may_be_gone, findings)
        findings = _check_as_a_whole(job, used, findings)
    return TrainingSet(
        job,
        scan.reader,
        tuple(used),
        tuple(left_out),
        scan.class_images,
        tuple(findings),
        scan.is_whole,
        len(scan.pending),
    )


def _item(job: Job, scan: Scan, scanned: ScannedPhoto) -> Item:
    """The form asks this of thousands of photos at every edit, so an item is made anew only after its own."""
    edit = next(filter(None, map(job.captions.get, scanned.names)), "")
    if (known := scan.captioned.get(scanned)) and known.edit == edit:
        return known
    findings = Findings(finding.about(scanned.name) for finding in scanned.picture.findings)
    chosen = choose(job, scanned.concept, scanned.entry, edit, scanned.model_caption, findings)
    photo = None
    if scanned.picture.photo:
        chosen.judge(scanned.name, job, scanned.among_captioned, findings)
        photo = chosen.given_to(scanned.picture.photo, scanned.entry, scanned.concept)
    if photo and not at_level(findings, Level.ERROR):
        _warn_if_cut_off(scanned.name, photo, scan.cut_off_remark, findings)
    scan.captioned[scanned] = item = Item(scanned, edit, chosen, photo, tuple(findings))
    return item


def _warn_if_cut_off(name: str, photo: Photo, remark_on: Callable[[str], str], findings: Findings) -> None:
    if remark := next(filter(None, map(remark_on, photo.captions)), ""):
        findings.warn(_CUT_OFF, name, remark, "caption_tokens")


def _check_names(
    setting: str, names: Collection[str], scan: Scan, may_be_gone: Collection[str], findings: Findings
) -> None:
    """Add an error for each name in `excluded` or `captions` that no photo has."""
    if not names:
        return
    known: set[str] = set()
    for one in scan.photos:
        known.update(one.names_to_exclude if setting == "excluded" else one.names)
    # A file that is left out in any case does no harm.
    known.update(finding.file for finding in scan.findings if setting == "excluded" and finding.level is Level.SKIPPED)
    unknown = [name for name in names if name not in known]
    by_last_part = {_last_part(one.name): one.name for one in scan.photos} if unknown else {}
    for count, name in enumerate(unknown):
        namesake = by_last_part.get(_last_part(name))
        if name in may_be_gone and not namesake:
            continue
        if count < _MOST_MATCHED_LOOSELY and (inside := _first_photo_in(name, scan)):
            message = (
                f'is in {setting}, which takes photos and no folders. Name each one, such as "{inside}", or move the'
                " folder away"
            )
            findings.error("unknown_name", name, message, setting)
            continue
        nearest = namesake
        if not nearest and count < _MOST_MATCHED_LOOSELY:
            nearest = _nearest(name, by_last_part)
        hint = f'Did you mean "{nearest}"?' if nearest else "Take it out."
        findings.error("unknown_name", name, f"is in {setting}, and no photo has that name. {hint}", setting)


def _first_photo_in(folder: str, scan: Scan) -> str | None:
    part = f"/{posixpath.normpath(fold(folder)).removesuffix('/*')}/"
    return next((one.name for one in scan.photos if part in fold(f"/{one.entry.file}")), None)


def _last_part(name: str) -> str:
    """Return a file's own name, without what people get wrong: its folders, its ending and its letter case."""
    return posixpath.splitext(posixpath.basename(fold(name)))[0]


def _nearest(name: str, by_last_part: dict[str, str]) -> str | None:
    close = difflib.get_close_matches(_last_part(name), by_last_part, n=1, cutoff=0)
    return by_last_part[close[0]] if close else None


def _check_as_a_whole(job: Job, used: list[Item], findings: Findings) -> Findings:
    awaits_captions = any(finding.code in _MAY_BRING_CAPTIONS for finding in findings)
    for number, concept in enumerate(job.all_concepts, 1):
        own = [item for item in used if item.scanned.concept_number == number]
        if not own:
            findings.error("all_excluded", "", f"Every photo in {concept.images} is excluded. Put some back.")
        elif awaits_captions:
            findings = _without(findings, "no_caption", own)  # the question comes first
        elif not any(item.chosen.texts for item in own):
            findings = _without(findings, "no_caption", own)  # one line says it for all of them
            message = (
                'has no captions, so the job needs a prompt, such as prompt = "a photo of sks dog"; or have'
                " `nbtrain caption` write them"
            )
            findings.error("no_prompt", concept.images, message, "prompt")
    if all(item.chosen.origin == "user" for item in used):  # no other run's captions would be used
        findings = Findings(finding for finding in findings if finding.code != OF_ANOTHER_RUN)
    photos = [item.photo for item in used if item.photo]
    if job.has_pairs and used and (job.held_out or 0) >= len(used):
        message = f"held_out is {job.held_out}, which leaves none of the {len(used)} pairs to train on. Lower it."
        findings.error("invalid_setting", "", message, "held_out")
    if job.crop_to_subject and photos and not any(photo.mask or photo.has_auto_mask for photo in photos):
        message = 'crop_to_subject: no photo has a mask to crop to. Set masks = "auto".'
        findings.error("no_masks", "", message, "crop_to_subject")
    return findings


def _without(findings: Findings, code: str, items: Iterable[Item]) -> Findings:
    names = {item.name for item in items}
    return Findings(finding for finding in findings if not (finding.code == code and finding.file in names))

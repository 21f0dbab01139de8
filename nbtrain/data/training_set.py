"""Build a job's `TrainingSet` from a scan, by applying its edited captions and its exclusions."""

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
from nbtrain.data.final_captions import ChosenCaptions, choose_captions
from nbtrain.data.photos import STRAY_SOURCE, Photo
from nbtrain.data.scan import Scan, ScannedPhoto
from nbtrain.data.sources import PhotoReader
from nbtrain.data.tokens import cut_off_checker
from nbtrain.models.base import Base
from nbtrain.settings.job import Job

_MAX_NAMES_WITH_HINTS = 20  # each hint looks at every photo
_CUT_OFF = "caption_cut_off"
_QUESTIONS_ABOUT_CAPTIONS = ("caption_column_in_doubt", "kohya_folders_in_doubt", "table_outside")


@dataclass(frozen=True)
class Item:
    """One of the job's photos, even one that is excluded or cannot be used."""

    scanned: ScannedPhoto
    edit: str
    """Its entry in the job's `captions`."""
    chosen: ChosenCaptions
    photo: Photo | None
    """None if it cannot be used, or has yet to be decoded."""
    findings: tuple[Finding, ...]

    @property
    def name(self) -> str:
        """Return its name in the job's `captions` and `excluded`."""
        return self.scanned.name

    @property
    def caption(self) -> str:
        """Return its captions as they are written, one on each line."""
        return "\n".join(self.chosen.texts)


@dataclass(frozen=True)
class TrainingSet:
    """The photos that a job trains on, with their final captions, and all that was noticed about them."""

    job: Job
    reader: PhotoReader
    items: tuple[Item, ...]
    """The photos that are not excluded."""
    excluded_items: tuple[Item, ...]
    class_images: dict[str, list[Photo]]
    """The user's own class images, by class prompt."""
    findings: tuple[Finding, ...]
    is_whole: bool
    """False if one of the job's folders, zips or data sets could not be listed."""
    pending: int = 0
    """How many photos have yet to be decoded. Only the form leaves any, and shows the others meanwhile."""

    @functools.cached_property
    def photos(self) -> list[Photo]:
        """Return the photos that are usable and not excluded."""
        return [item.photo for item in self.items if item.photo]

    @functools.cached_property
    def errors(self) -> list[Finding]:
        """Return the findings that stop the job, including its questions."""
        return at_level(self.findings, Level.ERROR)

    @property
    def triggers(self) -> list[str]:
        """Return the photos' distinct trigger words."""
        return list(dict.fromkeys(photo.trigger for photo in self.photos if photo.trigger))

    @property
    def photos_in_epoch(self) -> int:
        """Return the number of photos with their repeats. A held-out pair counts as having the mean repeats."""
        if not self.photos:
            return 0
        total = sum(photo.repeats for photo in self.photos)
        held_out = self.job.objective.held_out_count(self.job.held_out, len(self.photos))
        total -= total * held_out // len(self.photos)
        return max(1, total)

    def findings_with_tokenizer(self, base: Base) -> list[Finding]:
        """Return the findings, with the captions measured again by the tokenizer of a base that has been fetched."""
        findings = Findings(finding for finding in self.findings if finding.code != _CUT_OFF)
        warning_for = functools.cache(cut_off_checker(base, self.job))
        for item in self.items:
            if item.photo:
                _warn_if_cut_off(item.name, item.photo, warning_for, findings)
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
    used = []
    left_out = []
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
        _check_names(job, scan, may_be_gone, findings)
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
    """Return a photo with its final captions.

    The form asks this of thousands of photos at every edit, so an item is cached until its own caption is edited.
    """
    edit = ""
    for name in scanned.names:
        edit = job.captions.get(name, "")
        if edit:
            break
    cached = scan.item_cache.get(scanned)
    if cached and cached.edit == edit:
        return cached

    findings = Findings(finding.about(scanned.name) for finding in scanned.picture.findings)
    chosen = choose_captions(job, scanned.concept, scanned.entry, edit, scanned.model_caption, findings)
    photo = None
    if scanned.picture.photo:
        chosen.check(scanned.name, job, scanned.among_captioned, findings)
        photo = chosen.apply_to(scanned.picture.photo, scanned.entry, scanned.concept)
    if photo and not at_level(findings, Level.ERROR):
        _warn_if_cut_off(scanned.name, photo, scan.cut_off_warning, findings)
    item = Item(scanned, edit, chosen, photo, tuple(findings))
    scan.item_cache[scanned] = item
    return item


def _warn_if_cut_off(name: str, photo: Photo, warning_for: Callable[[str], str], findings: Findings) -> None:
    for caption in photo.captions:
        warning = warning_for(caption)
        if warning:
            findings.warn(_CUT_OFF, name, warning, "caption_tokens")
            return


def _check_names(job: Job, scan: Scan, may_be_gone: Collection[str], findings: Findings) -> None:
    """Add an error for each name in `excluded` or `captions` that no photo has."""
    if job.excluded:
        known = {name for photo in scan.photos for name in photo.names_to_exclude}
        # Excluding a file that is skipped in any case does no harm.
        known.update(finding.file for finding in scan.findings if finding.level is Level.SKIPPED)
        unknown = [name for name in job.excluded if name not in known]
        _report_unknown_names("excluded", unknown, scan, may_be_gone, findings)
    if job.captions:
        known = {name for photo in scan.photos for name in photo.names}
        unknown = [name for name in job.captions if name not in known]
        _report_unknown_names("captions", unknown, scan, may_be_gone, findings)


def _report_unknown_names(
    setting: str, names: list[str], scan: Scan, may_be_gone: Collection[str], findings: Findings
) -> None:
    if not names:
        return
    by_bare_name = {_bare_name(photo.name): photo.name for photo in scan.photos}
    for index, name in enumerate(names):
        nearest = by_bare_name.get(_bare_name(name))
        if name in may_be_gone and not nearest:
            continue
        if index < _MAX_NAMES_WITH_HINTS:
            photo_inside = _first_photo_in(name, scan)
            if photo_inside:
                message = (
                    f'is in {setting}, which takes photos and no folders. Name each one, such as "{photo_inside}", or'
                    " move the folder away"
                )
                findings.error("unknown_name", name, message, setting)
                continue
            nearest = nearest or _nearest(name, by_bare_name)
        hint = f'Did you mean "{nearest}"?' if nearest else "Take it out."
        findings.error("unknown_name", name, f"is in {setting}, and no photo has that name. {hint}", setting)


def _first_photo_in(folder: str, scan: Scan) -> str | None:
    """Return the first photo in a folder of this name, at any depth."""
    part = f"/{posixpath.normpath(fold(folder)).removesuffix('/*')}/"
    for photo in scan.photos:
        if part in fold(f"/{photo.entry.file}"):
            return photo.name
    return None


def _bare_name(name: str) -> str:
    """Return a file's own name, without what people get wrong: its folders, its ending and its letter case."""
    return posixpath.splitext(posixpath.basename(fold(name)))[0]


def _nearest(name: str, by_bare_name: dict[str, str]) -> str | None:
    close = difflib.get_close_matches(_bare_name(name), by_bare_name, n=1, cutoff=0)
    if not close:
        return None
    return by_bare_name[close[0]]


def _check_as_a_whole(job: Job, used: list[Item], findings: Findings) -> Findings:
    """Return the findings with those about the whole set added, and without those that these make needless."""
    awaits_captions = any(finding.code in _QUESTIONS_ABOUT_CAPTIONS for finding in findings)
    for number, concept in enumerate(job.all_concepts, 1):
        items = [item for item in used if item.scanned.concept_number == number]
        if not items:
            findings.error("all_excluded", "", f"Every photo in {concept.images} is excluded. Put some back.")
        elif awaits_captions:
            findings = _without(findings, "no_caption", items)  # the question comes first
        elif not any(item.chosen.texts for item in items):
            findings = _without(findings, "no_caption", items)  # one line says it for all of them
            message = (
                'has no captions, so the job needs a prompt, such as prompt = "a photo of sks dog"; or have'
                " `nbtrain caption` write them"
            )
            findings.error("no_prompt", concept.images, message, "prompt")
    if all(item.chosen.origin == "user" for item in used):  # no other run's captions would be used
        findings = Findings(finding for finding in findings if finding.code != OF_ANOTHER_RUN)
    photos = [item.photo for item in used if item.photo]
    if job.objective.has_right_answers and used and (job.held_out or 0) >= len(used):
        message = f"held_out is {job.held_out}, which leaves none of the {len(used)} pairs to train on. Lower it."
        findings.error("invalid_setting", "", message, "held_out")
    if job.crop_to_subject and photos and not any(photo.mask or photo.has_auto_mask for photo in photos):
        message = 'crop_to_subject: no photo has a mask to crop to. Set masks = "auto".'
        findings.error("no_masks", "", message, "crop_to_subject")
    return findings


def _without(findings: Findings, code: str, items: Iterable[Item]) -> Findings:
    names = {item.name for item in items}
    return Findings(finding for finding in findings if not (finding.code == code and finding.file in names))

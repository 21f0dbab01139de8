"""Run all checks on a job's measured photos, and show the result."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbtrain.auditing import single_photos, whole_set
from nbtrain.auditing.measures import Measures
from nbtrain.auditing.whole_set import Audited
from nbtrain.core import pictures
from nbtrain.core.errors import listing
from nbtrain.core.findings import Finding, Findings
from nbtrain.core.text import as_html, counted
from nbtrain.data.captions.triggers import has_word
from nbtrain.data.photos import Photo
from nbtrain.data.reading import SMALL_SUBJECT
from nbtrain.data.training_set import TrainingSet
from nbtrain.settings.job import Concept, Job

_MOST_SHOWN = 48


@dataclass(frozen=True, repr=False)
class Audit:
    """What `nbtrain.audit` returns. It prints as a list, and a notebook shows the photos that it is about."""

    findings: list[Finding]
    """Each has a `code`, the photo's `file`, or none if it is about the whole set, and a `message` with the remedy."""
    data: TrainingSet = field(compare=False)

    def summary(self) -> str:
        """Return one sentence that says how many photos are worth a look."""
        total = counted(len(self.data.photos), "photo")
        flagged = len({finding.file for finding in self.findings if finding.file})
        if flagged:
            return f"The audit flags {flagged} of {total}. Nothing has been removed."
        return f"The audit has looked at {total}, and flags none."

    def to_json(self) -> dict[str, Any]:
        """Return what `nbtrain audit --json` prints."""
        return {"photos": len(self.data.photos), "findings": [finding.to_json() for finding in self.findings]}

    def __repr__(self) -> str:
        if not self.findings:
            return self.summary()
        return listing(self.summary(), [finding.as_sentence() for finding in self.findings], most=_MOST_SHOWN)

    def _repr_html_(self) -> str:
        messages = defaultdict(list)
        for finding in self.findings:
            messages[finding.file].append(finding.as_sentence())
        flagged = [(item.photo, item.name) for item in self.data.items if item.photo and item.name in messages]
        tiles = [(self.data.reader.crop(photo), "\n".join(messages[name])) for photo, name in flagged[:_MOST_SHOWN]]
        heading = " ".join([self.summary(), *messages[""]])
        return f"<p>{as_html(heading)}</p>{pictures.html_grid(tiles)}"


def findings_of(data: TrainingSet, measures: Mapping[str, Measures]) -> list[Finding]:
    """Return the audit's findings. `measures` has each photo's by its digest, and a photo without any is left out."""
    by_concept: dict[int, dict[str, Photo]] = defaultdict(dict)
    for item in data.items:
        if item.photo and item.photo.digest in measures:
            by_concept[item.scanned.concept_number][item.name] = item.photo
    # `check` has already measured each photo's size, and the subject of one with a mask.
    findings = [finding for finding in data.findings if finding.code in (SMALL_SUBJECT, "low_resolution")]
    for number, photos in by_concept.items():
        findings += _of_concept(data.job, data.job.all_concepts[number - 1], photos, measures)
    return sorted(findings, key=lambda finding: finding.file)


def _of_concept(job: Job, concept: Concept, photos: dict[str, Photo], measures: Mapping[str, Measures]) -> Findings:
    findings = Findings()
    by_trigger = _by_subject(job, concept, photos)
    of_a_subject = {name for names in by_trigger.values() for name in names}
    for name, photo in photos.items():
        single_photos.check_quality(name, measures[photo.digest], findings)
        if name in of_a_subject and not photo.mask:
            single_photos.check_framing(name, measures[photo.digest], findings)

    faults = Counter(finding.file for finding in findings)
    audited = {
        name: Audited(name, measures[photo.digest], math.prod(photo.size), faults[name])
        for name, photo in photos.items()
    }
    if not job.objective.takes_source:  # several pairs may well have one result
        whole_set.check_repeats(list(audited.values()), findings)
    for names in by_trigger.values():
        # A blurred or dark photo looks unlike the others, and a burst looks like a majority.
        flagged = {finding.file for finding in findings}
        whole_set.check_strangers([audited[name] for name in names if name not in flagged], findings)
        whole_set.check_variety([audited[name] for name in names], findings)
    return findings


def _by_subject(job: Job, concept: Concept, photos: dict[str, Photo]) -> dict[str, list[str]]:
    """Return the names of each subject's photos. A style's photos, and those that share no name, have no subject."""
    if not job.objective.has_subject or has_word(concept.prompt or "", "style"):
        return {}
    groups = defaultdict(list)
    for name, photo in photos.items():
        groups[photo.trigger or photo.caption].append(name)
    subjects = {}
    for key, names in groups.items():
        is_style = all(has_word(photos[name].caption, "style") for name in names)
        is_named = photos[names[0]].trigger or len(names) == len(photos)
        if is_named and not is_style:
            subjects[key] = names
    return subjects

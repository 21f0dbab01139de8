"""`GridAudit`: the audit's findings for the photo grid, which follow along as photos are removed and put back."""

from __future__ import annotations

from collections import defaultdict

from nbtrain.auditing.audit import Audit, findings_of
from nbtrain.auditing.measures import Measures
from nbtrain.core.findings import Finding
from nbtrain.data.training_set import Item, TrainingSet


class GridAudit:
    """Holds the measures of the photos that have been audited. Until then it finds nothing."""

    def __init__(self) -> None:
        self.measures: dict[str, Measures] = {}
        self._audited: object = None
        self._findings: list[Finding] = []

    def add(self, measures: dict[str, Measures]) -> None:
        """Take more photos' measures, by their digests."""
        self.measures |= measures
        self._audited = None

    def has_seen(self, item: Item) -> bool:
        """Return whether the photo has been audited."""
        return item.photo is not None and item.photo.digest in self.measures

    def lacks_any(self, data: TrainingSet) -> bool:
        """Return whether some photos have not been audited."""
        return any(photo.digest not in self.measures for photo in data.photos)

    def of(self, data: TrainingSet) -> Audit:
        """Return the audit of these photos. An edited caption does not make it run again."""
        photos = [(item.name, item.photo.digest, item.photo.trigger) for item in data.items if item.photo]
        if (photos, data.job.prompt) != self._audited:
            self._findings = findings_of(data, self.measures)
            self._audited = (photos, data.job.prompt)
        return Audit(self._findings, data)

    def by_file(self, data: TrainingSet) -> dict[str, list[str]]:
        """Return the findings' messages by the name of their photo. Those about the whole set are under ""."""
        if not self.measures:
            return {}
        messages = defaultdict(list)
        for finding in self.of(data).findings:
            messages[finding.file].append(finding.message)
        return dict(messages)

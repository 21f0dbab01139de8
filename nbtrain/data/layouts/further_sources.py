"""Find a pair's further sources among its pictures: in a table's column, a subfolder, or by a word in their names."""

from __future__ import annotations

from nbtrain.data.layouts import pair_names
from nbtrain.data.layouts.pair_tables import listed_pairs
from nbtrain.data.layouts.roles import Roles
from nbtrain.data.layouts.trees import Tree
from nbtrain.settings.job import Job, source_word


class FurtherSources:
    """The further sources that lie inside one folder or zip."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.words = [source_word(place) for place in job.further_sources]
        """For each further source, the word that marks it, or None if it has a folder of its own."""
        self._files: dict[str, list[str]] = {}
        self._source_of: dict[str, dict[str, str]] = {}

    @property
    def files(self) -> set[str]:
        """Return every file that is a further source."""
        return {name for names in self._files.values() for name in names}

    def find(self, tree: Tree, roles: Roles) -> None:
        """Find the files of each further source among the pictures."""
        for word in filter(None, self.words):
            in_tables: dict[str, str] = {}
            for pairs in listed_pairs(tree, roles.texts, roles.photos, self.job, word).values():
                in_tables |= {target: pair.source for target, pair in pairs.items() if pair.source}
            if in_tables:
                self._source_of[word] = in_tables
            self._files[word] = list(in_tables.values()) or pair_names.marked(roles.photos, word)

    def match(self, photos: list[str]) -> None:
        """Match the files that no table has assigned to the `photos`, by name."""
        for word, names in self._files.items():
            if word not in self._source_of:
                self._source_of[word] = pair_names.match(photos, names, word)

    def of(self, photo: str) -> tuple[tuple[str, str] | None, ...]:
        """Return a photo's further sources, as `Entry.references` has them."""
        names = [self._source_of.get(word or "", {}).get(photo) for word in self.words]
        return tuple(("", name) if name else None for name in names)

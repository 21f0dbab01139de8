"""Find the pictures that a table's row or a caption file's name refers to."""

from __future__ import annotations

import functools
import posixpath
import re
from collections import defaultdict

from nbtrain.core.text import fold
from nbtrain.data.layouts.names import StemIndex, stem
from nbtrain.data.layouts.roles import Roles
from nbtrain.data.layouts.trees import Tree

_FILE_NAME = re.compile(r"[^\s\"',;:|/\\]+")  # "a.png" in 'photos/a.png,"a dog"'


class PictureIndex:
    """The photos and class images of one folder or zip. Each lookup table is built when it is first needed."""

    def __init__(self, tree: Tree, roles: Roles) -> None:
        self.tree = tree
        self.photos = roles.photos
        self.pictures = roles.photos + roles.class_images

    def find_for_row(self, table: str, name: str) -> set[str]:
        """Return the pictures that the file name in a table's row may mean, trying its exact path first."""
        path = _path_from(table, name)
        if path in self._paths:
            return {path}
        folded_path = fold(path)
        if folded_path in self._by_folded_path:
            return self._by_folded_path[folded_path]

        table_folder = posixpath.dirname(table)
        same_name = self._by_name.get(posixpath.basename(folded_path), ())
        below_table = {picture for picture in same_name if picture.startswith(table_folder)}
        if len(below_table) != 1:
            nearest = self.find_by_stem(stem(name))
            if nearest:
                return {nearest}
        return below_table

    def find_by_stem(self, path: str) -> str | None:
        """Return the one picture that fits this stem best. A photo wins over a class image of the same name."""
        for index in self._stem_indexes:
            picture = index.find(path)
            if picture:
                return picture
        return None

    def is_left_out(self, table: str, name: str) -> bool:
        """Return whether a table's row names a file that is there but is not used, such as one of another split."""
        return _path_from(table, name) in self._other_files

    def is_mentioned_in(self, text: str) -> bool:
        """Return whether the start of a text holds the name of any of the pictures."""
        words = set(_FILE_NAME.findall(fold(text[: 2**16])))
        return any(word in self._by_name and not word.isdecimal() for word in words)

    @functools.cached_property
    def _paths(self) -> set[str]:
        return set(self.pictures)

    @functools.cached_property
    def _other_files(self) -> set[str]:
        return set(self.tree.names) - self._paths

    @functools.cached_property
    def _by_folded_path(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for picture in self.pictures:
            for spelling in self.tree.spellings(picture):
                found[fold(spelling)].add(picture)
        return found

    @functools.cached_property
    def _by_name(self) -> dict[str, set[str]]:
        """The pictures by their folded file name, with and without its extension."""
        found: dict[str, set[str]] = defaultdict(set)
        for path, pictures in self._by_folded_path.items():
            name = posixpath.basename(path)
            found[name] |= pictures
            found[posixpath.splitext(name)[0]] |= pictures
        return found

    @functools.cached_property
    def _stem_indexes(self) -> list[StemIndex]:
        stems = {picture: stem(picture) for picture in self.pictures}
        photo_stems = {photo: stems[photo] for photo in self.photos}
        return [StemIndex(stems), StemIndex(photo_stems)]


def _path_from(table: str, name: str) -> str:
    """Return the path in the tree of a name that is relative to a table's folder."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(table), name.replace("\\", "/")))

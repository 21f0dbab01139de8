"""Collect each picture's captions from the text files of its folder or zip."""

from __future__ import annotations

from nbtrain.data.layouts.caption_tables import Captions, TableReader, table_rank
from nbtrain.data.layouts.column_choice import ColumnChoice
from nbtrain.data.layouts.picture_index import PictureIndex
from nbtrain.data.layouts.roles import Roles
from nbtrain.data.layouts.sidecars import SidecarReader, match_sidecars
from nbtrain.data.layouts.trees import Tree


def read_captions(tree: Tree, roles: Roles, columns: ColumnChoice) -> Captions:
    """Return each picture's captions: those in its own sidecar files, or else those in the first table that has any.

    Whatever looks like a caption and is not used is reported in `columns.findings`.
    """
    index = PictureIndex(tree, roles)
    sidecars, other_files = match_sidecars(roles, index)

    captions = {}
    sidecar_reader = SidecarReader(roles, index, columns)
    for picture, files in sidecars.items():
        found = sidecar_reader.read(picture, files)
        if found:
            captions[picture] = found
    with_sidecar = set(captions)

    table_reader = TableReader(index, columns, all_have_sidecars=with_sidecar.issuperset(roles.photos))
    for file in sorted(other_files, key=table_rank):
        for picture, found in table_reader.read(file).items():
            if picture not in captions:
                captions[picture] = found
            elif captions[picture] != found:
                winner = "its own caption file" if picture in with_sidecar else "another table"
                message = f"its caption in {file} is not used, since it has {winner}"
                columns.findings.warn("caption_outranked", picture, message)

    columns.ask_about_tags_only()
    columns.check_stated_columns(table_reader.unreadable)
    return captions

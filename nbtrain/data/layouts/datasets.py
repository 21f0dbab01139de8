"""Read captioned data sets through the `datasets` package: from the Hub, from parquet files, or saved to disk."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core.errors import NbtrainError, UserError, summary
from nbtrain.core.files import cache_folder
from nbtrain.core.findings import Findings
from nbtrain.data.captions import caption_columns
from nbtrain.data.captions.caption_columns import TAG_COLUMNS, ColumnInDoubt, is_among, pick_column
from nbtrain.data.captions.caption_lines import from_cell
from nbtrain.data.captions.tables import FILE_COLUMNS
from nbtrain.data.captions.triggers import trigger_in
from nbtrain.data.layouts.pair_tables import INSTRUCTION_COLUMNS, SOURCE_COLUMNS, TARGET_COLUMNS, side_column
from nbtrain.data.layouts.roles import SPLITS, no_such_split
from nbtrain.data.photos import Entry
from nbtrain.models import hub_calls
from nbtrain.settings.field_types import as_list
from nbtrain.settings.job import Concept, Job, source_word

SAVED_MARKS = ("dataset_dict.json", "dataset_info.json")
"""The files that mark a folder as one that `save_to_disk` wrote."""
_ROWS_AT_A_TIME = 64
_NAME_BREAK = re.compile(r"[-_.]")  # "-" and "." in "train-00000.parquet"


class DatasetSource:
    """The `Source` for a data set. Its pictures are called "row 3", and the sources of pairs "row 3 of input"."""

    def __init__(
        self, location: str, job: Job, parquet_files: Sequence[Path] = (), folder_pictures: Sequence[Path] = ()
    ) -> None:
        """Load the job's split, and choose its columns. `folder_pictures` are those beside a metadata.parquet."""
        datasets = _import_datasets(location)
        self.location = location
        self.job = job
        self.folder_pictures = folder_pictures
        self.folder = Path(location)
        if not os.path.isdir(location):
            self.folder = self.folder.parent
        self.left_out = Findings()
        loaded = _load(datasets, location, job.split, list(parquet_files), self.left_out)
        rows = _choose_split(loaded, location, job.split, self.left_out)

        features = rows.features
        picture_columns = []
        text_columns = []
        for name, feature in features.items():
            if isinstance(feature, datasets.Image) or "binary" in repr(feature):
                picture_columns.append(name)
            elif "string" in repr(feature) and not is_among(name, FILE_COLUMNS):
                text_columns.append(name)
        self.source_columns: list[str] = []
        if job.has_source_files:
            for source in as_list(job.sources):
                self.source_columns.append(_source_column(job, source, picture_columns, location))
                picture_columns.remove(self.source_columns[-1])
        self.image_column = _image_column(job, features, picture_columns, location)
        self.text_columns = [name for name in text_columns if name != self.image_column]
        for name in picture_columns:
            if name != self.image_column:
                self.left_out.skip("other_column", f"column {name}", "not the image_column, nor the sources")

        used_columns = [self.image_column, *self.source_columns]
        for name in used_columns:
            # Left undecoded, the pictures go through the same decoder as any other photo.
            if isinstance(features[name], datasets.Image):
                rows = rows.cast_column(name, datasets.Image(decode=False))
        self.rows = rows
        self.picture_rows = {name: rows.select_columns([name]) for name in used_columns}

    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        """Yield an entry for each row, and add what is left out or in doubt to `findings`."""
        findings += self.left_out
        self._report_unlisted(findings)
        trigger = trigger_in(self.job, concept)
        try:
            column = self._caption_column(trigger)
        except ColumnInDoubt as doubt:
            findings.ask("caption_column_in_doubt", self.location, str(doubt), "caption_column", doubt.answers)
            column = None
        is_tags = False
        cells = iter([""] * len(self.rows))
        if column:
            is_tags = is_among(column, TAG_COLUMNS)
            cells = self._cells(column)
        for index, cell in enumerate(cells):
            captions = tuple(text for text in from_cell(cell, trigger, is_tags) if text)
            sources = [("", f"row {index} of {column}") for column in self.source_columns]
            yield Entry(f"row {index}", captions, before=next(iter(sources), None), references=tuple(sources[1:]))

    def read(self, file: str) -> bytes:
        """Return the bytes of a picture, which its cell holds or points to. Raises `OSError`."""
        row, _, column = file.removeprefix("row ").partition(" of ")
        [cell] = self.picture_rows[column or self.image_column][int(row)].values()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str):
            return b""
        if cell.startswith(("hf://", "zip://")):
            from datasets import DownloadConfig
            from datasets.utils.file_utils import xopen

            with xopen(cell, "rb", download_config=DownloadConfig(token=hub_calls.token_for_reading())) as stream:
                return bytes(stream.read())
        return (self.folder / cell).read_bytes()

    def _caption_column(self, trigger: str | None) -> str | None:
        """Return the column that holds the captions, if there is one. Raises `ColumnInDoubt`."""
        given = self.job.caption_column
        if caption_columns.is_off(given):
            return None
        if given:
            return _given_column(self.rows.features, given, "caption_column", self.location)
        if self.job.objective.takes_source:
            instructions = pick_column(self.text_columns, None, INSTRUCTION_COLUMNS)
            if instructions:
                return instructions
        column = caption_columns.caption_column(self.text_columns, self._cells, trigger)
        if column and is_among(column, TAG_COLUMNS):
            tags = (str(cell) for cell in self._cells(column))
            if caption_columns.may_be_keywords(tags, trigger, self.job):
                raise ColumnInDoubt([column])
        return column

    def _report_unlisted(self, findings: Findings) -> None:
        """Report the pictures beside a metadata.parquet that are in none of the split's rows."""
        if not self.folder_pictures:
            return
        listed = set()
        for column, rows in self.picture_rows.items():
            for row in rows:
                path = row[column]
                if isinstance(path, dict):
                    path = path.get("path")
                if isinstance(path, str):
                    listed.add(os.path.realpath(self.folder / path))
        for picture in self.folder_pictures:
            if os.path.realpath(picture) not in listed:
                name = picture.relative_to(self.folder).as_posix()
                findings.skip("not_in_table", name, f"metadata.parquet does not list it in the {self.job.split} split")

    def _cells(self, column: str) -> Iterator[Any]:
        """Yield a column's values, with the name of each class label in place of its number."""
        label_names = getattr(self.rows.features[column], "names", None)
        for batch in self.rows.select_columns([column]).iter(_ROWS_AT_A_TIME):
            for value in batch[column]:
                if label_names and value is not None:
                    yield label_names[value]
                else:
                    yield value


def _import_datasets(location: str) -> Any:
    try:
        import datasets
    except ImportError:
        what = "a data set" if os.path.exists(location) else "not a folder here. As a Hub data set, it is one"
        raise UserError(f"{location} is {what} that needs the datasets package: run `pip install datasets`.") from None
    return datasets


def _load(datasets: Any, location: str, split: str, parquet_files: list[Path], left_out: Findings) -> Any:
    """Return the data set at `location`, or a dict of them by split."""
    path = Path(location)
    cache = str(cache_folder() / "datasets")
    try:
        if not path.is_absolute():
            name = location.removeprefix("https://huggingface.co/datasets/").strip("/")
            return _load_from_hub(datasets, name)
        if any((path / mark).is_file() for mark in SAVED_MARKS) and not parquet_files:
            return datasets.load_from_disk(location)
        if any(file.name == "metadata.parquet" for file in parquet_files):
            return datasets.load_dataset("imagefolder", data_dir=location, cache_dir=cache)
        in_split = _files_in_split(parquet_files, split, location)
        for file in sorted(set(parquet_files) - set(in_split)):
            left_out.skip("other_split", file.name, f"not in the {split} split")
        files = [glob.escape(str(file)) for file in in_split]
        rows = datasets.load_dataset(
            "parquet", data_files=files, split="train", cache_dir=cache, batch_size=_ROWS_AT_A_TIME
        )
        return {split: rows}
    except NbtrainError:
        raise
    except Exception as error:
        reason = summary(error.__cause__ or error)
        raise UserError(f"The data set {location} cannot be read ({reason}). Copy or download it again.") from None


def _load_from_hub(datasets: Any, name: str) -> Any:
    try:
        return hub_calls.read(name, lambda token: datasets.load_dataset(name, token=token), "data set")
    except datasets.exceptions.DatasetNotFoundError as error:
        raise UserError(
            f"{name} is not a folder here, and the Hub says: {summary(error)} Check the path or the id."
        ) from None


def _files_in_split(files: list[Path], split: str, location: str) -> list[Path]:
    """Return the parquet files of a split. Files that are not divided into splits are all for training."""
    starts_with_split = re.compile(rf"{re.escape(split)}(?![a-z])")  # "train-0.parquet", but not "trainers.parquet"
    in_split = [file for file in files if starts_with_split.match(file.name) or file.parent.name == split]
    if in_split:
        return in_split
    first_words = {_NAME_BREAK.split(file.name)[0] for file in files}
    folders = {file.parent.name for file in files}
    splits = sorted(SPLITS & (first_words | folders))
    if split != "train" or len(splits) > 1:
        raise no_such_split(location, split, splits)
    return files


def _choose_split(loaded: Any, location: str, split: str, left_out: Findings) -> Any:
    """Return the rows of a split. A data set's only split counts as "train", whatever it is called."""
    splits = loaded
    if not isinstance(loaded, dict):
        splits = {"train": loaded}
    if split in splits:
        for name in sorted(splits.keys() - {split}):
            left_out.skip("other_split", f"split {name}", f"not the {split} split")
        return splits[split]
    if len(splits) > 1 or split != "train":
        raise no_such_split(location, split, list(splits))
    return next(iter(splits.values()))


def _source_column(job: Job, source: str, picture_columns: list[str], location: str) -> str:
    """Return the column that one of the job's `sources` stands for. Raises `UserError` if there is none."""
    given = source_word(source)
    if os.path.isabs(source) and source != job.images:  # a column's name is taken for a path if a folder here has it
        given = Path(source).name
    fix = "It has one column of pictures; degrade makes them"
    if len(picture_columns) > 1:
        candidates = picture_columns
        if job.image_column:
            candidates = [name for name in picture_columns if not pick_column([name], job.image_column, ())]
        column = side_column(candidates, given, SOURCE_COLUMNS)
        if column:
            return column
        fix = f"Set sources to one of {candidates}"
    called = f" called {given}" if given else ""
    raise UserError(f"{location} has no column of sources{called}. {fix}.")


def _image_column(job: Job, features: Any, picture_columns: list[str], location: str) -> str:
    """Return the column that holds the photos. Raises `UserError` if there is none, or if it is in doubt."""
    given = job.image_column
    if not given and job.objective.takes_source:
        given = side_column(picture_columns, None, TARGET_COLUMNS)
    if given:
        return _given_column(features, given, "image_column", location)
    column = pick_column(picture_columns or features, None, FILE_COLUMNS)
    if column:
        return column
    if len(picture_columns) == 1:
        return picture_columns[0]
    if not picture_columns:
        raise UserError(f"{location} has no column of pictures among {list(features)}. Set image_column.")
    message = f"{location} has several columns that could be meant. Set image_column to one of {picture_columns}."
    if side_column(picture_columns, None, SOURCE_COLUMNS):
        message += ' If they are pairs, set sources = "auto".'
    raise UserError.about("image_column", message, "image_column_in_doubt")


def _given_column(features: Any, given: str, setting: str, location: str) -> str:
    column = pick_column(features, given, ())
    if not column:
        message = f"{location} has no column called {given}. Set {setting} to one of {list(features)}."
        raise UserError.about(setting, message)
    return column

"""Captioned data sets, through the `datasets` package: on the Hub, as parquet files, or saved to disk."""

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
from nbtrain.settings.job import Concept, Job

SAVED_MARKS = ("dataset_dict.json", "dataset_info.json")
_ROWS_AT_A_TIME = 64


class DatasetSource:
    def __init__(
        self, location: str, job: Job, parquet_files: Sequence[Path] = (), beside: Sequence[Path] = ()
    ) -> None:
        """`beside` are the pictures in the folder of a metadata.parquet."""
        try:
            import datasets
        except ImportError:
            what = "a data set" if os.path.exists(location) else "not a folder here. As a Hub data set, it is one"
            raise UserError(
                f"{location} is {what} that needs the datasets package: run `pip install datasets`."
            ) from None
        self.left_out = Findings()
        loaded = _load(datasets, location, job.split, list(parquet_files), self.left_out)
        rows = _choose_split(loaded, location, job.split, self.left_out)
        kinds = rows.features
        pictures = [name for name, kind in kinds.items() if isinstance(kind, datasets.Image) or _holds_bytes(kind)]
        texts = [name for name, kind in kinds.items() if "string" in repr(kind) and name not in pictures]
        self.befores = _source_column(job, pictures, location) if job.has_pairs and not job.degrade else None
        pictures = [name for name in pictures if name != self.befores]
        target = job.image_column or (side_column(pictures, None, TARGET_COLUMNS) if job.has_pairs else None)
        self.pictures = _picture_column(kinds, target, pictures, location)
        if self.pictures is None:
            raise UserError(f"{location} has no column of pictures among {list(kinds)}. Set image_column.")
        self.texts = [name for name in texts if name != self.pictures and not is_among(name, FILE_COLUMNS)]
        self.location, self.job, self.beside = location, job, beside
        for name in pictures:
            if name != self.pictures:
                self.left_out.skip("other_column", f"column {name}", "not the image_column, nor the sources")
        # Left undecoded, the pictures go through the same decoder as any other photo.
        sides = list(filter(None, [self.pictures, self.befores]))
        for name in (name for name in sides if isinstance(kinds[name], datasets.Image)):
            rows = rows.cast_column(name, datasets.Image(decode=False))
        self.rows, self.picture_rows = rows, {name: rows.select_columns([name]) for name in sides}
        self.folder = Path(location) if os.path.isdir(location) else Path(location).parent

    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        findings += self.left_out
        self._report_unlisted(findings)
        trigger = trigger_in(self.job, concept)
        try:
            column = self._caption_column(trigger)
        except ColumnInDoubt as doubt:
            findings.ask("caption_column_in_doubt", self.location, str(doubt), "caption_column", doubt.answers)
            column = None
        is_tags = column is not None and is_among(column, TAG_COLUMNS)
        cells = self._cells(column) if column else [""] * len(self.rows)
        for index, cell in enumerate(cells):
            before = ("", f"row {index} of {self.befores}") if self.befores else None
            yield Entry(f"row {index}", tuple(filter(None, from_cell(cell, trigger, is_tags))), before=before)

    def _caption_column(self, trigger: str | None) -> str | None:
        given = self.job.caption_column
        if caption_columns.is_off(given):
            return None
        if given:
            return _given_column(self.rows.features, given, "caption_column", self.location)
        if self.job.has_pairs and (instructions := pick_column(self.texts, None, INSTRUCTION_COLUMNS)):
            return instructions
        column = caption_columns.caption_column(self.texts, self._cells, trigger)
        is_tags = column is not None and is_among(column, TAG_COLUMNS)
        if column and is_tags and caption_columns.may_be_keywords(map(str, self._cells(column)), trigger, self.job):
            raise ColumnInDoubt([column])
        return column

    def _report_unlisted(self, findings: Findings) -> None:
        """Name the pictures beside a metadata.parquet that are in none of the split's rows."""
        if not self.beside:
            return
        cells = [row[name] for name, rows in self.picture_rows.items() for row in rows]
        paths = [cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
        listed = {os.path.realpath(self.folder / path) for path in paths if isinstance(path, str)}
        for picture in self.beside:
            if os.path.realpath(picture) not in listed:
                name = picture.relative_to(self.folder).as_posix()
                findings.skip("not_in_table", name, f"metadata.parquet does not list it in the {self.job.split} split")

    def _cells(self, column: str) -> Iterator[Any]:
        label_names = getattr(self.rows.features[column], "names", None)
        for batch in self.rows.select_columns([column]).iter(_ROWS_AT_A_TIME):
            for value in batch[column]:
                yield label_names[value] if label_names and value is not None else value

    def read(self, file: str) -> bytes:
        row, _, column = file.removeprefix("row ").partition(" of ")
        [cell] = self.picture_rows[column or str(self.pictures)][int(row)].values()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str) and cell.startswith(("hf://", "zip://")):
            from datasets import DownloadConfig
            from datasets.utils.file_utils import xopen

            with xopen(cell, "rb", download_config=DownloadConfig(token=hub_calls.token_for_reading())) as stream:
                return bytes(stream.read())
        if isinstance(cell, str):
            return (self.folder / cell).read_bytes()
        return cell if isinstance(cell, bytes) else b""


def _load(datasets: Any, location: str, split: str, parquet_files: list[Path], left_out: Findings) -> Any:
    path, cache = Path(location), str(cache_folder() / "datasets")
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
        raise UserError(f"The data set {location} cannot be read: {summary(error.__cause__ or error)}") from None


def _load_from_hub(datasets: Any, name: str) -> Any:
    try:
        return hub_calls.read(name, lambda token: datasets.load_dataset(name, token=token), "data set")
    except datasets.exceptions.DatasetNotFoundError as error:
        raise UserError(f"{name} is not a folder here, and the Hub says: {summary(error)}") from None


def _files_in_split(files: list[Path], split: str, location: str) -> list[Path]:
    start = re.compile(rf"{re.escape(split)}(?![a-z])")
    if in_split := [file for file in files if start.match(file.name) or file.parent.name == split]:
        return in_split
    names = {part for file in files for part in (re.split(r"[-_.]", file.name)[0], file.parent.name)}
    splits = sorted(names & SPLITS)
    if split != "train" or len(splits) > 1:
        raise no_such_split(location, split, splits)
    return files


def _choose_split(loaded: Any, location: str, split: str, left_out: Findings) -> Any:
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    if split in splits:
        for name in sorted(splits.keys() - {split}):
            left_out.skip("other_split", f"split {name}", f"not the {split} split")
        return splits[split]
    if len(splits) > 1 or split != "train":
        raise no_such_split(location, split, list(splits))
    return next(iter(splits.values()))


def _holds_bytes(kind: Any) -> bool:
    return "binary" in repr(kind)


def _source_column(job: Job, pictures: list[str], location: str) -> str:
    # A column may have the name of a folder here, and is then taken for its path.
    given = Path(job.source_folder).name if job.source_folder else job.source_word
    others = [name for name in pictures if not (job.image_column and pick_column([name], job.image_column, ()))]
    if len(pictures) > 1 and (column := side_column(others, given, SOURCE_COLUMNS)):
        return column
    fix = (
        f"Set sources to one of {others}" if len(pictures) > 1 else "It has one column of pictures; degrade makes them"
    )
    raise UserError(f"{location} has no column of sources{f' called {given}' if given else ''}. {fix}.")


def _given_column(kinds: Any, given: str, setting: str, location: str) -> str:
    if column := pick_column(kinds, given, ()):
        return column
    raise UserError.about(setting, f"{location} has no column called {given}. Set {setting} to one of {list(kinds)}.")


def _picture_column(kinds: Any, given: str | None, pictures: list[str], location: str) -> str | None:
    if given:
        return _given_column(kinds, given, "image_column", location)
    column = pick_column(pictures or kinds, None, FILE_COLUMNS)
    if column is None and len(pictures) > 1:
        hint = ' If they are pairs, set sources = "auto".' if side_column(pictures, None, SOURCE_COLUMNS) else ""
        message = f"{location} has several columns that could be meant. Set image_column to one of {pictures}.{hint}"
        raise UserError.about("image_column", message, "image_column_in_doubt")
    return column or next(iter(pictures), None)

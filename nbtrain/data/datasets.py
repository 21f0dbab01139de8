"""Captioned data sets, through the `datasets` package: on the Hub, as parquet files, or saved to disk."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain.core.errors import NbtrainError, UserError, summary
from nbtrain.core.files import cache_folder
from nbtrain.core.job import Concept, Job
from nbtrain.data.caption_lines import from_cell
from nbtrain.data.captions import trigger_in
from nbtrain.data.pair_tables import INSTRUCTION_COLUMNS, SOURCE_COLUMNS, TARGET_COLUMNS, side_column
from nbtrain.data.photos import Entry, Findings
from nbtrain.data.tables import (
    CAPTION_COLUMNS,
    FILE_COLUMNS,
    TAG_COLUMNS,
    first_text,
    other_caption_columns,
    pick_column,
    unused_columns,
)
from nbtrain.models import hub_calls

SAVED_MARKS = ("dataset_dict.json", "dataset_info.json")
_ROWS_AT_A_TIME = 64


class DatasetSource:
    def __init__(self, location: str, job: Job, parquet_files: list[Path] | None = None) -> None:
        try:
            import datasets
        except ImportError:
            what = "a data set" if os.path.exists(location) else "not a folder here. As a Hub data set, it is one"
            raise UserError(
                f"{location} is {what} that needs the datasets package: run `pip install datasets`."
            ) from None
        rows = _choose_split(_load(datasets, location, job.split, parquet_files or []), location, job.split)
        kinds = rows.features
        pictures = [name for name, kind in kinds.items() if isinstance(kind, datasets.Image) or _holds_bytes(kind)]
        texts = [name for name, kind in kinds.items() if "string" in repr(kind) and name not in pictures]
        self.befores = _source_column(job, pictures, location) if job.has_pairs and not job.degrade else None
        pictures = [name for name in pictures if name != self.befores]
        target = job.image_column or (side_column(pictures, None, TARGET_COLUMNS) if job.has_pairs else None)
        self.pictures = _column(kinds, target, FILE_COLUMNS, pictures, "image_column", location)
        if self.pictures is None:
            raise UserError(f"{location} has no column of pictures among {list(kinds)}. Set image_column.")
        texts = [name for name in texts if name != self.pictures and not pick_column([name], None, FILE_COLUMNS)]
        usual = INSTRUCTION_COLUMNS if job.has_pairs else CAPTION_COLUMNS
        self.captions = _column(kinds, job.caption_column, usual, texts, "caption_column", location)
        self.location, self.job = location, job
        self.unused = [] if job.caption_column else other_caption_columns(texts, self.captions)
        # Left undecoded, the pictures go through the same decoder as any other photo.
        sides = list(filter(None, [self.pictures, self.befores]))
        for name in (name for name in sides if isinstance(kinds[name], datasets.Image)):
            rows = rows.cast_column(name, datasets.Image(decode=False))
        self.rows, self.picture_rows = rows, {name: rows.select_columns([name]) for name in sides}
        self.folder = Path(location) if os.path.isdir(location) else Path(location).parent

    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        trigger, is_tags = (
            trigger_in(self.job, concept),
            bool(self.captions and pick_column([self.captions], None, TAG_COLUMNS)),
        )
        findings.warnings += unused_columns(self.location, self.unused)
        for index, value in enumerate(self._all_captions()):
            captions = (first_text(value),) if self.job.reading == 1 else from_cell(value, trigger, is_tags)
            before = ("", f"row {index} of {self.befores}") if self.befores else None
            yield Entry(f"row {index}", tuple(filter(None, captions)), before=before)

    def _all_captions(self) -> Iterator[Any]:
        if self.captions is None:
            yield from [""] * len(self.rows)
            return
        label_names = getattr(self.rows.features[self.captions], "names", None)
        for batch in self.rows.select_columns([self.captions]).iter(_ROWS_AT_A_TIME):
            for value in batch[self.captions]:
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


def _load(datasets: Any, location: str, split: str, parquet_files: list[Path]) -> Any:
    path, cache = Path(location), str(cache_folder() / "datasets")
    try:
        if not path.is_absolute():
            name = location.removeprefix("https://huggingface.co/datasets/").strip("/")
            return _load_from_hub(datasets, name)
        if any((path / mark).is_file() for mark in SAVED_MARKS) and not parquet_files:
            return datasets.load_from_disk(location)
        if any(file.name == "metadata.parquet" for file in parquet_files):
            return datasets.load_dataset("imagefolder", data_dir=location, cache_dir=cache)
        in_split = [file for file in parquet_files if file.name.startswith(split) or file.parent.name == split]
        files = [glob.escape(str(file)) for file in in_split or parquet_files]
        return datasets.load_dataset(
            "parquet", data_files=files, split="train", cache_dir=cache, batch_size=_ROWS_AT_A_TIME
        )
    except NbtrainError:
        raise
    except Exception as error:
        raise UserError(f"The data set {location} cannot be read: {summary(error.__cause__ or error)}") from None


def _load_from_hub(datasets: Any, name: str) -> Any:
    try:
        return hub_calls.read(name, lambda token: datasets.load_dataset(name, token=token), "data set")
    except datasets.exceptions.DatasetNotFoundError as error:
        raise UserError(f"{name} is not a folder here, and the Hub says: {summary(error)}") from None


def _choose_split(loaded: Any, location: str, split: str) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    if split not in loaded and (len(loaded) > 1 or split != "train"):
        raise UserError(f"{location} has no split called {split}. Set split to one of {list(loaded)}.")
    return loaded[split] if split in loaded else next(iter(loaded.values()))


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


def _column(
    kinds: Any, given: str | None, usual: tuple[str, ...], fitting: list[str], setting: str, location: str
) -> str | None:
    if given:
        if column := pick_column(kinds, given, ()):
            return column
        raise UserError(f"{location} has no column called {given}. Set {setting} to one of {list(kinds)}.")
    column = pick_column(fitting or kinds, None, usual)
    if column is None and len(fitting) > 1:
        may_be_pairs = setting == "image_column" and side_column(fitting, None, SOURCE_COLUMNS)
        hint = ' If they are pairs, set sources = "auto".' if may_be_pairs else ""
        raise UserError(f"{location} has several columns that could be meant. Set {setting} to one of {fitting}.{hint}")
    return column or next(iter(fitting), None)

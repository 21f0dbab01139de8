"""Track which caption columns a folder's files offer, and ask the user to choose where that is in doubt."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbtrain.core.findings import Findings
from nbtrain.data.captions import caption_columns, caption_lines
from nbtrain.data.captions.caption_columns import TAG_COLUMNS, ColumnInDoubt, is_among, pick_column
from nbtrain.data.captions.tables import shortened
from nbtrain.settings.job import Job
from nbtrain.settings.validation import did_you_mean


class ColumnChoice:
    """The state that sidecar files and tables share, since one `caption_column` setting answers for them all."""

    def __init__(self, job: Job, trigger: str | None, findings: Findings) -> None:
        self.job = job
        self.trigger = trigger
        self.findings = findings
        self.seen: set[str] = set()
        """Every name that `caption_column` could be set to."""
        self.matched_settings: set[str] = set()
        """Those of the settings `caption_column` and `image_column` that have matched a column."""
        self._asked: set[tuple[str, ...]] = set()
        self._tags_only: dict[str, str] = {}
        """The captions that consist only of tags, each with its file."""

    def captions_from(self, file: str, caption_cell: Any, tags_cell: Any) -> tuple[str, ...]:
        """Return the captions that one picture's caption and tags make, and remember tags that stand alone."""
        captions = caption_lines.from_cell(caption_cell, self.trigger)
        tag_lists = caption_lines.from_cell(tags_cell, self.trigger, is_tags=True)
        if not captions:
            self._tags_only |= dict.fromkeys(tag_lists, file)
        return caption_lines.with_tags(captions, tag_lists)

    def require_chosen(self, label: str, cells: Iterable[Any]) -> None:
        """Raise `ColumnInDoubt` unless `caption_column` names these texts, or is unset and all hold the trigger.

        `label` is their column's name. Texts without a column go by the name of their file or folder.
        """
        self.seen.add(label)
        if self.job.caption_column:
            is_chosen = pick_column([label], self.job.caption_column, ()) is not None
        else:
            is_chosen = caption_columns.all_have_trigger(cells, self.trigger)
        if not is_chosen:
            raise ColumnInDoubt([label])

    def ask(self, file: str, doubt: ColumnInDoubt) -> None:
        """Ask which column of a file holds the captions, or skip the file if the job has named another column."""
        if self.job.caption_column:
            self.findings.skip("not_the_caption_column", file, "caption_column does not name it")
        elif tuple(doubt.columns) not in self._asked:  # one answer serves for all such files
            self._asked.add(tuple(doubt.columns))
            self.findings.ask("caption_column_in_doubt", file, str(doubt), "caption_column", doubt.answers)

    def ask_about_tags_only(self) -> None:
        """Ask whether tags that came without a caption are captions, if they may be a photo library's keywords."""
        if self._tags_only and caption_columns.may_be_keywords(self._tags_only, self.trigger, self.job):
            first_file = next(iter(self._tags_only.values()))
            tag_columns = sorted(column for column in self.seen if is_among(column, TAG_COLUMNS))
            self.ask(first_file, ColumnInDoubt(tag_columns))

    def check_stated_columns(self, unreadable_tables: dict[str, str]) -> None:
        """Add an error if files could hold captions, but none has the columns that the job names.

        `unreadable_tables` has the reason for each table that could not be read and was only warned about.
        """
        given = self.job.caption_column
        if given and pick_column(self.seen, given, ()):
            self.matched_settings.add("caption_column")
        unmatched = set(caption_columns.stated(self.job)) - self.matched_settings
        if not unmatched:
            return
        if any(finding.code == "unreadable_table" for finding in self.findings):
            return
        if given and "caption_column" in unmatched and self.seen:
            columns = sorted(self.seen)
            message = (
                f'caption_column is "{given}", which no file has.{did_you_mean(given, columns)} Set it to one of'
                f' {shortened(columns)}, or to "off".'
            )
            self.findings.error("unknown_name", "", message, "caption_column")
            return
        for table, reason in unreadable_tables.items():  # one of them must be the table that is meant
            self.findings.error("unreadable_table", table, reason, "image_column")

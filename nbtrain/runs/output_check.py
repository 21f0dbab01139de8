"""Check that a job's `output` folder can take the run."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from nbtrain.core import hosts, run_folder
from nbtrain.core.errors import UserError
from nbtrain.core.files import LONGEST_NAME, nearest_existing
from nbtrain.settings.job import Job


def check_output(job: Job) -> None:
    """Raise `UserError` if the output cannot be written, or the run's files would mix with the user's pictures."""
    output = Path(job.output)
    hosts.require_mounted(output)
    try:
        os.stat(output)
    except OSError as error:
        # The system stops at the first folder that is missing, so the names below it are measured here.
        has_long_name = any(len(os.fsencode(part)) > LONGEST_NAME for part in output.parts)
        if error.errno == errno.ENAMETOOLONG or has_long_name:
            raise UserError(
                f"output's path is too long: a name in it may have {LONGEST_NAME} bytes. Shorten it.",
                code="path_too_long",
            ) from None
    existing = nearest_existing(output)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(
            f"Cannot write the run to {output}: {existing} is not a writable folder. Choose another output."
        )
    for concept in job.all_concepts:
        is_among_class_images = concept.class_images and output.is_relative_to(concept.class_images)
        if job.output == concept.images or is_among_class_images:
            raise UserError(f"output is {output}, among your own pictures. Choose a folder of its own.")
        for place in filter(None, (concept.images, concept.class_images)):
            if Path(place).parent == output and Path(place).name in run_folder.FIXED_FOLDERS:
                raise UserError(
                    f"Your pictures are in {place}, where the run writes its own files. Rename that folder.",
                    code="photos_in_run_folder",
                )
    for name in run_folder.FOLDERS:
        path = output / name
        if os.path.lexists(path) and not path.is_dir():
            raise UserError(
                f"{path} is a file, and the run needs that name for a folder. Rename it.", code="file_in_the_way"
            )

"""Route each request to its handler. mypy checks that every kind of request has one."""

from __future__ import annotations

from typing import assert_never

from nbtrain import tasks
from nbtrain.worker.doctor.installation import check_installation
from nbtrain.worker.doctor.timing import time_step
from nbtrain.worker.export.checkpoint import export_step
from nbtrain.worker.inference.embedding import embed_step
from nbtrain.worker.inference.sampling import sample
from nbtrain.worker.preparing.captions import write_captions
from nbtrain.worker.preparing.masks import find_masks
from nbtrain.worker.preparing.measuring import measure_photos
from nbtrain.worker.profiling.fit import fit_profile
from nbtrain.worker.training.stages import encode, make_class_images, train


def dispatch(request: tasks.Request, channel: tasks.Channel) -> None:
    """Run the handler for `request`."""
    match request:
        case tasks.Train():
            train(request, channel)
        case tasks.Encode():
            encode(request, channel)
        case tasks.MakeClassImages():
            make_class_images(request, channel)
        case tasks.Export():
            export_step(request, channel)
        case tasks.Sample():
            sample(request, channel)
        case tasks.Embed():
            embed_step(request, channel)
        case tasks.WriteCaptions():
            write_captions(request, channel)
        case tasks.FindMasks():
            find_masks(request, channel)
        case tasks.MeasurePhotos():
            measure_photos(request, channel)
        case tasks.FitProfile():
            fit_profile(request, channel)
        case tasks.CheckInstallation():
            check_installation(request, channel)
        case tasks.TimeStep():
            time_step(request, channel)
        case _:
            assert_never(request)

"""Record what a release stores and offers, for `test_promises.py`.

With that release installed: `python tests/released/record.py NAME SCRATCH`. SCRATCH is a new folder, whose path ends up
in the records. `tests/released/NAME.tar.xz` is never changed afterwards.
"""

import os
import shutil
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from nbtrain_widgets import JobForm
from support import interface, tiny
from support.helpers import noise_png, write_files

import nbtrain

BRIEF = {"steps": 20, "rank": 1, "num_class_images": 2, "sample_steps": 2, "preview_every": 0, "learning_rate": 1e-3}


def stop_midway(job):
    """Leaves the run half done, and `unbroken.safetensors` beside it: the weights that this release ends with."""
    home = Path(job.output).parent
    whole = nbtrain.train(job.replace(output=home / "whole", mirror=False))
    [weights] = [whole.weights] if whole.weights.is_file() else whole.weights.glob("unet/*.safetensors")
    shutil.copy(weights, home / "unbroken.safetensors")
    if job.model != "practice":  # one finished run is enough
        shutil.rmtree(whole.path)

    def press_stop(event):
        if isinstance(event, nbtrain.events.Step) and event.step == 2:
            raise KeyboardInterrupt

    assert not nbtrain.train(job, press_stop).finished


def small_model(family, folder):
    import torch

    pipe = tiny.pipeline(family)
    if family == "sd15":
        shape = {"block_out_channels": (8, 8), "mid_block_type": None}
        pipe.unet = type(pipe.unet).from_config(pipe.unet.config | shape | {"_use_default_values": []})
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            torch.nn.Module.half(part)
    pipe.save_pretrained(folder)
    return folder


def record_defaults(home):
    """Runs that rest on the release's defaults and on its reading of folders, which a later one may change."""
    unsized = {name: value for name, value in BRIEF.items() if name not in ("steps", "rank")}
    for kind in ("style", "captioned"):  # they are never trained
        JobForm(home / kind, kind=kind, model="practice", recipe="classic", **unsized)
    shutil.copytree(home / "project/photos", home / "fast/photos")
    stop_midway(JobForm(home / "fast", kind="style", name="zwx", model="practice", steps=20, rank=1).ready_job())

    sdxl, z_image = (small_model(family, home / "models" / family) for family in ("sdxl", "z-image"))
    pairs = [f"{side}/{number}.png" for side in ("before", "after") for number in (1, 2)]
    cases = {
        "sdxl": (["a.png", "b.png"], {"model": sdxl, "prompt": "a photo of my fluffy Bruno"}),
        "z-image": (["a.png", "b.png"], {"model": z_image, "rank": 1}),
        "one-folder": (["3_beach/a.png", "3_beach/b.png"], {"model": sdxl, "rank": 1}),
        "dated": (["1_beach/a.png", "12_june/b.png"], {"model": sdxl, "rank": 1}),
        "found-pairs": (pairs, {"model": home / "models/flux2-klein", "rank": 1, "prompt": "make it night"}),
    }
    for case, (files, settings) in cases.items():
        photos = write_files(home / case / "photos", {file: noise_png(seed) for seed, file in enumerate(files)})
        usual = {"prompt": "a photo of sks ball", "steps": 20, **unsized}
        job = nbtrain.Job(images=photos, output=home / case / "run", **usual | settings)
        save_portably(job, home / case / "job.toml")
        stop_midway(job)


def save_portably(job, file):
    job.save(file)
    file.write_text(file.read_text().replace(str(file.parents[1]), ".."))


def main(name, scratch):
    os.environ["NBTRAIN_CACHE"] = str(scratch / "cache")
    home = scratch / name
    photos = Path(nbtrain.practice_job(home / "project").images)
    form = JobForm(home / "project", name="zwx", category="ball", model="practice", **BRIEF)
    form.update(captions={"beach.png": "zwx ball on the beach"}, ema=True, train_text_encoder=True, flip=True)
    stop_midway(form.ready_job())

    sd15, klein = (small_model(family, home / "models" / family) for family in ("sd15", "flux2-klein"))
    jobs = {
        "mirrored-dora": {"model": sd15, "dora": True, "targets": "all", "alpha": 3, "mirror": True},
        "prodigy": {"model": sd15, "optimizer": "prodigy", "learning_rate": 1},
        "full": {"model": sd15, "method": "full", "offload_optimizer": True, "ema": True, "offload_ema": True},
        "flux": {"model": klein, "quantize": "nf4"},
    }
    for case, settings in jobs.items():
        own = shutil.copytree(photos, home / case / "photos")
        job = nbtrain.Job(images=own, prompt="a photo of sks ball", output=home / case / "run", **BRIEF | settings)
        save_portably(job.replace(images=photos), home / case / "job.toml")
        stop_midway(job)
        shutil.rmtree(own)
    # This one has only the copy that its mirror keeps.
    file = home / "mirrored-dora/job.toml"
    file.write_text(file.read_text().replace("../project/photos", "./photos"))
    record_defaults(home)
    (home / "interface.json").write_text(interface.as_json())
    shutil.make_archive(Path(__file__).with_name(name), "xztar", home)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())

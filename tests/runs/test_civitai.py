"""The folder and the zip for Civitai."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from nbtrain_widgets import CivitaiPanel
from PIL import Image
from safetensors import safe_open
from support import tiny
from support.helpers import Log, command, pixel_gap, quadrants, refused, tensors, train

import nbtrain

pytestmark = pytest.mark.usefixtures("inline")


def export(run, **options):
    return run.export_civitai(on_event=Log(), **options)


def names(folder):
    return sorted(file.name for file in Path(folder).iterdir())


def test_the_pictures_name_the_lora_by_the_hashes_of_the_file_beside_them(job, capsys):
    run = train(job)
    options = {"negative_prompt": "blurry,\nugly", "sampler": "Euler a", "strength": 0.8, "hires": 1.5}
    [sample] = drawn = run.sample("sks ball, (red:1.2)", 1, seed=5, on_event=Log(), **options)
    words = ("--title", "Bäll: v1.0", "--author", "Me", "--license", "CC0", "--description", "A <b>toy</b>.")
    code, result, _ = command(capsys, "export", run.path, "--civitai", *words, "--gallery", *drawn.paths)

    folder = Path(result["folder"])
    assert (code, names(folder)) == (0, ["B_ll_v1.0-4.safetensors", "description.txt", "sample-1.png"])
    content = Path(result["weights"]).read_bytes()
    of_file = hashlib.sha256(content).hexdigest()[:10]
    of_tensors = hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()[:12]
    picture = Image.open(folder / "sample-1.png")
    assert picture.info == {
        "parameters": "sks ball, (red:1.2) <lora:B_ll_v1.0-4:0.8>\nNegative prompt: blurry, ugly\n"
        "Steps: 2, Sampler: Euler a, CFG scale: 3, Seed: 5, Size: 64x64, Model: practice, Denoising strength: 0.5,"
        f' Hires upscale: 1.5, Hires upscaler: Lanczos, RNG: CPU, Lora hashes: "B_ll_v1.0-4: {of_tensors}",'
        f' Hashes: {{"lora:B_ll_v1.0-4": "{of_file}"}}'
    }
    assert pixel_gap(picture, sample) == 0

    with safe_open(result["weights"], "pt") as lora:
        metadata = lora.metadata()
    stated = [metadata[f"modelspec.{name}"] for name in ("title", "author", "license", "description")]
    assert stated == list(words[1::2])
    ours = tensors(Path(result["weights"]))
    assert all(ours[name].equal(value) for name, value in tensors(run.weights).items())
    tiny.stock(nbtrain.practice_model(), Path(result["weights"]))
    text = (folder / "description.txt").read_text(encoding="utf-8")
    assert all(part in text for part in ("A <b>toy</b>.", "Trigger words: sks", "Strength: 1", "DPM++ 2M", "CC0"))
    with zipfile.ZipFile(result["zip"]) as archive:
        assert {name: archive.read(name) for name in names(folder)} == {
            file.name: file.read_bytes() for file in folder.iterdir()
        }


def test_a_single_file_base_is_named_with_its_hash(job):
    file = shutil.copy(train(job, output="first").export(layout="single_file", on_event=Log()), "my, base.safetensors")
    run = train(job, model=Path(file).absolute(), config_from=nbtrain.practice_model())
    text = Image.open(export(run).folder / "sample-1.png").info["parameters"]
    of_model = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:10]
    assert f"Model hash: {of_model}, Model: my_ base," in text
    assert json.loads(text.partition("Hashes: ")[2])["model"] == of_model


def test_nothing_private_goes_along(job, tmp_path):
    base = shutil.copytree(nbtrain.practice_model(), tmp_path / "secret folder/base")
    run = train(job, model=base, captions={"beach.png": "sks ball, secret caption"}, preview_every=4)
    run.sample("sks ball, secret caption", 1, on_event=Log())
    run.sample("sks ball redrawn", 1, image=quadrants(), on_event=Log())
    kit = export(run)
    assert list(kit.gallery) == run.previews.paths
    for file in [*kit.folder.iterdir(), kit.zip]:
        assert not any(word in file.read_bytes() for word in (b"secret", b"beach", str(tmp_path).encode())), file


def test_a_gallery_never_holds_a_picture_from_another_base_or_step(job, hub):
    run = train(job, checkpoint_every=2)
    other = train(job, output="other").export(layout="folder", on_event=Log())
    elsewhere = nbtrain.Run(run.path, model=other).sample(job.prompt, 1, on_event=Log())
    assert run.push("me/ball", dry_run=True, on_event=Log()).gallery == {}
    with refused("drawn_on_another_base"):
        run.push("me/ball", gallery=elsewhere.paths, on_event=Log())
    with refused("drawn_on_another_base"):
        export(run, gallery=elsewhere.paths)
    with refused("drawn_with_other_weights"):
        export(run, gallery=run.sample(job.prompt, 1, step=2, on_event=Log()).paths)
    kit = export(run)
    assert (len(kit.gallery), elsewhere.paths[0] in kit.gallery) == (4, False)


def test_a_second_export_replaces_the_first_unless_that_was_edited(job):
    run = train(job)
    panel = CivitaiPanel(run)
    panel.title.value = "Ball"
    panel.author.value = "Me"
    panel.export.click()
    next(iter(panel.gallery.ticks.values())).value = False
    kit = export(run)
    assert (names(kit.folder.parent), len(names(kit.folder))) == (["Ball-4", "Ball-4.zip"], 5)
    assert (CivitaiPanel(run).author.value, "Author: Me" in kit.description) == ("Me", True)

    (kit.folder / "description.txt").write_text("my own words")
    assert export(run).folder.name == "Ball-4-2"
    assert kit.description == "my own words"


def test_mistakes_are_refused_before_anything_is_written(job, capsys):
    run = train(job)
    with refused("no_title"):
        export(run, title=" ")
    assert command(capsys, "export", run.path, "--title", "Ball")[0] == 2
    with pytest.raises(nbtrain.UserError):
        export(run, description="hf_" + "a" * 34)
    assert not list(run.path.glob("civitai*"))
    with refused("not_a_lora"):
        export(train(job, method="full", output="full", steps=1))


def test_a_picture_that_was_left_out_stays_out(job):
    run = train(job)
    kept, _ = run.sample("sks ball <lora:other:1>", 2, on_event=Log()).paths
    export(run, gallery=[kept])
    kit = export(run)
    assert list(kit.gallery) == list(run.push("me/ball", dry_run=True, on_event=Log()).gallery) == [kept]
    assert Image.open(kit.folder / "sample-1.png").info["parameters"].count("<lora:") == 1

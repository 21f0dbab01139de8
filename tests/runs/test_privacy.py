"""No caption, path or photo is in a file that people pass on."""

import json
import shutil
from pathlib import Path

import pytest
from nbtrain_widgets import DownloadPanel
from safetensors.torch import load_file, save_file
from support.helpers import Log, noise_png, train, write_files

from nbtrain import Lora, UserError, events
from nbtrain.core import pictures
from nbtrain.kernel.diagnosis.doctor import _checkup
from nbtrain.models.header import read_header
from nbtrain.publishing.gallery import as_thumbnail
from nbtrain.runs import manifest
from nbtrain.settings.private import with_short_paths

pytestmark = pytest.mark.usefixtures("inline")
CAPTION = "sks ball, at 14 Linden Road"
TAGS, THUMBNAIL = "ss_tag_frequency", "modelspec.thumbnail"


@pytest.fixture
def captioned(job):
    write_files(job.images, {f"{photo.stem}.txt": CAPTION for photo in Path(job.images).glob("*.png")})
    return job.replace(prompt=None, steps=2, preview_every=2)


def holding(word, files):
    return [name for name, content in files.items() if word.encode() in content]


def contents(*paths):
    return {file.name: file.read_bytes() for file in paths}


def rewrite_export(run, change):
    """Put in place of the export what an earlier release would have written."""
    [entry] = [entry for entry in manifest.read(run.path) if entry.is_export]
    draft = Path("draft")
    (shutil.copytree if entry.path.is_dir() else shutil.copyfile)(entry.path, draft)
    change(draft)
    entry.discard()
    manifest.publish(entry, draft.rename, print)


def test_a_preview_of_a_caption_is_drawn_but_goes_nowhere(captioned, hub):
    run = train(captioned)
    [preview] = run.previews.paths
    assert holding("Linden", contents(preview, run.weights)) == []
    assert read_header(run.weights).metadata.keys().isdisjoint([TAGS, THUMBNAIL])
    assert run.push("me/ball").gallery == {}
    assert holding("Linden", hub.repos["me/ball"].files) == []
    with pytest.raises(UserError):
        run.push("me/ball", gallery=[preview])


def test_a_preview_of_a_typed_prompt_is_published(captioned, hub):
    run = train(captioned, preview_prompts=["sks ball on the moon"])
    [preview] = run.previews.paths
    assert run.push("me/ball").gallery == {preview: "sks ball on the moon"}
    assert read_header(run.weights).metadata[THUMBNAIL] == as_thumbnail(preview)


def test_a_sample_of_a_caption_goes_only_when_it_is_named(captioned, hub):
    run = train(captioned)
    of_caption = run.sample(CAPTION, 1, on_event=Log()).paths
    own = run.sample("sks ball, on the moon", 1, on_event=Log()).paths
    assert list(run.push("me/ball").gallery) == own
    assert list(run.push("me/ball", gallery=of_caption).gallery) == of_caption


def test_what_an_earlier_release_wrote_is_pushed_and_downloaded_without_its_captions(captioned, hub):
    run = train(captioned)
    [preview] = run.previews.paths
    pictures.save_png(pictures.load(preview), preview, pictures.notes(preview) | {"prompt": CAPTION})
    private = {
        TAGS: json.dumps({"photos": run.record.tags}),
        THUMBNAIL: as_thumbnail(preview),
        "ss_sd_model_name": r"C:\Users\Linden\mix",
    }
    rewrite_export(run, lambda file: save_file(load_file(run.weights), file, read_header(file).metadata | private))
    assert b"Linden" in run.weights.read_bytes()

    assert run.push("me/ball").gallery == {}
    DownloadPanel(run).download.click()
    files = hub.repos["me/ball"].files | contents(run.path / "downloads" / run.weights.name)
    assert holding("Linden", files) == holding(THUMBNAIL, files) == []
    with pytest.raises(UserError):
        run.push("me/ball", gallery=[shutil.copy(preview, "copy.png")])


def test_a_pairs_preview_names_neither_its_file_nor_its_caption(job):
    pairs = write_files("pairs", {"Linden.png": noise_png(), "Linden.txt": CAPTION})
    run = train(job, images=pairs, prompt=None, degrade=2, steps=1, preview_every=1)
    assert len(run.previews) == 1
    assert holding("Linden", contents(*run.previews.paths)) == []


def test_no_config_of_a_model_holds_a_path(job, models, hub, tmp_path):
    def add_paths(folder):
        for file in [*folder.glob("*/*config.json"), folder / "model_index.json"]:
            noted = {"name_or_path" if "tokenizer" in file.name else "_name_or_path": "/home/Linden/mix"}
            if file.parent.name == "text_encoder":
                noted["earlier_config"] = dict(noted)
            file.write_text(json.dumps(json.loads(file.read_text()) | noted))

    add_paths(base := shutil.copytree(models["sd15"], tmp_path / "base"))
    run = train(job, model=base, method="full", steps=1)
    exported = {str(file): file.read_bytes() for file in run.weights.rglob("*.*")}
    exported |= contents(run.export(layout="single_file", on_event=Log()))
    assert holding("Linden", exported) == holding(str(tmp_path), exported) == []

    [single] = [entry for entry in manifest.read(run.path) if entry.kind == "single_file"]
    single.discard()
    rewrite_export(run, add_paths)
    run.push("me/ball")
    assert holding("Linden", hub.repos["me/ball"].files) == []


def test_a_lora_made_from_others_has_no_caption_path_or_picture(job):
    run = train(job, steps=1)
    kept = {"ss_steps": "1", "modelspec.trigger_phrase": "sks", "modelspec.implementation": "https://a.example/b/c"}
    private = {
        TAGS: json.dumps({"1_Linden": {CAPTION: 6}}),
        THUMBNAIL: "data:image/jpeg;base64,Linden",
        "ss_datasets": json.dumps([{"tag_frequency": CAPTION}]),
        "ss_dataset_dirs": json.dumps({"1_Linden": {}}),
        "ss_sd_model_name": r"D:\Linden\mix.safetensors",
        "ss_vae_name": "/home/Linden/vae.safetensors",
        "ot_config": json.dumps({"concept": "Linden"}),
    }
    files = [Path(folder, "a.safetensors") for folder in ("Linden", "other")]
    for file in files:
        file.parent.mkdir()
        save_file(load_file(run.weights), file, kept | private)
    lora = Lora(files[0], "practice")
    for made in (lora.resize(1), lora.merge(files[1]), lora.convert("diffusers"), lora.convert("peft")):
        [file] = made.path.rglob("*.safetensors") if made.path.is_dir() else [made.path]
        assert b"Linden" not in file.read_bytes()
        assert (kept | {"ss_sd_model_name": "mix.safetensors"}).items() <= read_header(file).metadata.items()
    assert holding("Linden", contents(*run.sample("a ball", 1, loras=files, on_event=Log()).paths)) == []


def test_tags_that_were_asked_for_outlast_a_resize(captioned):
    lora = Lora(train(captioned, tags_in_file=True).weights, "practice")
    assert json.loads(lora.resize(1).metadata[TAGS]) == {"photos": {"sks ball": 6, "at 14 Linden Road": 6}}


@pytest.mark.parametrize(
    "path", ["/mnt/Linden/x.so", "~/Linden/x.so", r"C:\Users\Anna Linden\x.so", "/content/My Drive/Linden/x.so"]
)
def test_the_doctors_report_keeps_only_the_last_part_of_a_path(path):
    [check] = _checkup([events.Diagnosis("worker", "failed", f"cannot load '{path}' or {path} here")]).checks
    assert check.detail == "cannot load '.../x.so' or .../x.so here"


def test_links_ids_and_fractions_are_no_paths():
    text = "pip install torch --index-url https://download.pytorch.org/whl/cu126 for me/ball, 3 / 4 s/step"
    assert with_short_paths(text) == text

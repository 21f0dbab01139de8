import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nbtrain_widgets import JobForm
from PIL import Image
from support.captioners import blip, tagger
from support.forms import ask
from support.helpers import Log, codes, command, encoded, identical, refusal, refused, train, write_files

import nbtrain
from nbtrain import Concept, Job, UserError, events
from nbtrain.data.captions.model_captions import Written
from nbtrain.models.helpers import CaptionModel
from nbtrain.planning import captioner, hardware
from nbtrain.worker.preparing.describer import as_caption

pytestmark = pytest.mark.usefixtures("inline")
TAGGED = {"blue.png": "sks ball, blue theme, solo, ^_^", "red.png": "sks ball, red theme, solo, ^_^"}


@pytest.fixture
def job(job, tmp_path):
    files = {f"{colour}.png": encoded(Image.new("RGB", (96, 64), colour)) for colour in ("red", "blue", "green")}
    photos = write_files("mine", files | {"green.txt": "sks ball, my own"}).absolute()
    return job.replace(images=photos, caption_model=tagger(tmp_path))


def captions(job):
    return {photo.file: (photo.caption, photo.written_by) for photo in nbtrain.check(job).photos}


def test_the_command_fills_the_gaps_marks_them_and_touches_no_file(job, capsys):
    job.save("job.toml")
    before = {file: file.read_bytes() for file in [Path("job.toml"), *Path(job.images).iterdir()]}
    code, result, said = command(capsys, "caption", "job.toml")
    assert (code, result, "2 photos" in said, "CPU" in said) == (0, {"captions": TAGGED}, True, True)
    assert before == {file: file.read_bytes() for file in [Path("job.toml"), *Path(job.images).iterdir()]}
    expected = {file: (text, "tagger") for file, text in TAGGED.items()} | {"green.png": ("sks ball, my own", None)}
    assert captions("job.toml") == expected
    assert (nbtrain.caption(job, log := Log()), log) == (TAGGED, [])

    Path(job.images, "red.png").rename(Path(job.images, "moved.png"))
    write_files(job.images, {"blue.txt": "sks, written later"})
    another = job.replace(prompt="a photo of zwx ball", output="another")
    assert codes(refusal(nbtrain.check, another)) == ["captions_of_another_run"]
    assert captions(another.replace(use_model_captions=False))["moved.png"] == ("a photo of zwx ball", None)
    now = captions(another.replace(use_model_captions=True))
    assert now["moved.png"] == (TAGGED["red.png"].replace("sks", "zwx"), "tagger")
    assert now["blue.png"] == ("sks, written later", None)


def test_a_run_trains_on_them_keeps_its_own_copy_and_is_not_changed_by_later_ones(job):
    train(job, steps=1, output="earlier")
    nbtrain.caption(job, Log())
    assert train(job, steps=2, output="earlier").resumed_from == 1
    typed = train(job, captions=TAGGED, output="typed")
    train(job, steps=2, output="beside", use_model_captions=True)
    shutil.rmtree(job.output)
    assert identical(train(job, output="beside"), typed)
    nbtrain.caption(job.replace(output="earlier"), Log())
    with refused("caption_changed", "use_model_captions = false"):
        train(job, steps=3, output="earlier")
    assert train(job, steps=3, output="earlier", use_model_captions=False).resumed_from == 2


def test_stopping_keeps_what_is_written(job):
    def stop(event):
        if isinstance(event, events.Captioned):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="captions so far are kept"):
        nbtrain.caption(job, stop)
    assert (nbtrain.caption(job, log := Log()), len(log.of(events.Captioned))) == (TAGGED, 1)


def test_any_image_text_model_can_be_named_and_takes_the_place_of_the_one_before(job, hub, tmp_path):
    nbtrain.caption(job, Log())
    hub.publish("maker/blip", blip(tmp_path))
    written = nbtrain.caption(job.replace(caption_model="maker/blip"), Log())
    assert all(text.startswith("a photo of sks ball, word") for text in written.values())
    assert captions(job)["red.png"][1] == "maker/blip"


def test_what_cannot_caption_is_refused_before_its_weights_come(job, hub, models, monkeypatch, tmp_path):
    hub.publish("maker/text", models["sd15"] / "text_encoder")
    hub.publish("maker/too-large", blip(tmp_path))
    for settings, code in (
        ({"caption_model": "maker/text"}, "not_a_caption_model"),
        ({"caption_model": "nowhere"}, "unknown_caption_model"),
        ({"caption_model": "maker/too-large", "memory_limit": 0.5}, "does_not_fit"),
    ):
        with refused(code):
            nbtrain.caption(job.replace(**settings), Log())
    assert set(hub.downloads) == {"config.json"}
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="pip install onnxruntime"):
        nbtrain.caption(job.replace(caption_model="wd"), Log())


def test_a_t4_gets_the_larger_model_in_fp32(job):
    name = captioner.usual_model(hardware.T4, job)
    model = CaptionModel(name, Path(), [], False, 2_250_000_000)
    plans = [captioner.plan(model, hardware.named(card), job, 20) for card in ("T4", 8, "L4")]
    assert (name, [plan.setup.precision for plan in plans]) == (
        "HuggingFaceTB/SmolVLM-Instruct",
        ["fp32", "fp16", "bf16"],
    )
    assert "256M" in captioner.usual_model(hardware.probe("cpu"), job)


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        ("A photo of a dog  sitting on a stone.", "a photo of sks dog sitting on a stone"),
        (
            "In this image we can see a small brown dog on the grass. In the background there is a tree.",
            "a photo of sks dog on the grass, a tree in the background",
        ),
        ("In the foreground of the picture there is a dog .", "a photo of sks dog"),
        ("**The image shows** a cup and a saucer. On the right there", "a photo of sks dog, a cup and a saucer"),
        ("A photo of a dog 's face, in soft light, with a", "a photo of sks dog, a dog's face, in soft light"),
    ],
)
def test_a_caption_has_the_trigger_and_class_and_then_what_varies(answer, caption):
    written = Written("a.png", "model", as_caption(answer, is_cut=True))
    assert written.caption(Concept(images="a", prompt="a photo of sks dog")) == caption


def test_the_grids_button_writes_captions_that_an_edit_overrules(job):
    form = JobForm("project", model="practice", images=job.images, category="ball", caption_model=job.caption_model)
    assert form.grid.pages.view()["offers"]["caption"] == "Caption 2 photos"
    ask(form.grid, "caption")
    form.grid.act("edit", file="red.png", caption="sks ball, mended")
    view = JobForm("project").grid.pages.view()
    assert [(tile["caption"], tile["note"]) for tile in view["tiles"]] == [
        (TAGGED["blue.png"], "Written by tagger"),
        ("sks ball, my own", ""),
        ("sks ball, mended", ""),
    ]
    assert ("caption" in view["offers"], Path("project/model-captions.json").is_file()) == (False, True)
    assert captions(form.job)["blue.png"] == (TAGGED["blue.png"], "tagger")


@pytest.mark.slow
def test_the_real_default_model_describes_a_picture(outside_environment):
    photo = Path(nbtrain.practice_job("toy").images, "grass.png")
    Job(model="practice", images=photo, prompt="a photo of sks ball", output="run").save("job.toml")
    call = [sys.executable, "-m", "nbtrain", "caption", "job.toml", "--json"]
    [text] = json.loads(subprocess.check_output(call, env=outside_environment))["captions"].values()
    assert text.startswith("a photo of sks ball")
    assert 6 < len(text.split()) < 40 and "image" not in text

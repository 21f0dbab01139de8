"""An edit can have several sources, on the families that take them."""

import csv
from pathlib import Path

import pytest
import torch
from nbtrain_widgets import SamplePanel
from PIL import Image
from support import tiny, tiny_flux
from support.helpers import Log, command, distance, identical, noise_png, pixel_gap, refused, train, write_files

import nbtrain
from nbtrain.models.describe import describe
from nbtrain.settings.job import ModelJob
from nbtrain.worker.devices import HOST
from nbtrain.worker.families import open_family
from nbtrain.worker.families.values import Conditioning

pytestmark = pytest.mark.usefixtures("inline")
EDITORS = ["flux2-klein", "qwen-image-2.1", "flux3-klein"]
NAMES = "abc"
# Of the same area, so that each pipeline leaves them as they are.
SIZES = {"after": (64, 64), "person": (64, 64), "jacket": (128, 32)}


def picture(kind, name):
    return noise_png(list(SIZES).index(kind) * 10 + NAMES.index(name), SIZES[kind])


def lay_out(pattern):
    write_files("data", {pattern.format(kind=kind, name=name): picture(kind, name) for kind in SIZES for name in NAMES})


@pytest.fixture
def job(job, models):
    return job.replace(model=models["flux2-klein"], images="data", prompt="dress them", steps=2, learning_rate=0.05)


def sources_of(job):
    return {photo.file: [one.file for one in photo.source_pictures] for photo in nbtrain.check(job).photos}


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        ("{kind}/{name}.png", {"sources": ["person", "jacket"]}),
        ("{kind}/{name}.png", {"sources": "person | jacket", "images": "data/after"}),
        ("{kind}/{name}.png", {"sources": ["data/person", "data/jacket"], "images": "data/after"}),
        ("{kind}/{name}.png", {"sources": ["data/person", "jacket"]}),
        ("{name}_{kind}.png", {"sources": ["person", "jacket"]}),
    ],
)
def test_the_sources_are_found_in_folders_and_by_their_endings(job, pattern, settings):
    lay_out(pattern)
    report = nbtrain.check(job.replace(**settings))
    assert len(report.photos) == 3
    assert not report.warnings or all("smaller" in text for _, text in report.warnings)
    for name, photo in zip(NAMES, report.photos, strict=True):
        found = [report.reader.source(one.source).read(one.file) for one in photo.source_pictures]
        assert found == [picture("person", name), picture("jacket", name)]
    assert report.reader.shown(report.photos[0]).width >= 3 * 64


def test_numbered_endings_are_told_apart(job):
    files = {"after": "{}.png", "person": "{}_ref1.png", "jacket": "{}_ref2.png"}
    write_files("data", {files[kind].format(name): picture(kind, name) for kind in SIZES for name in NAMES})
    assert sources_of(job.replace(sources=["ref1", "ref2"]))["b.png"] == ["b_ref1.png", "b_ref2.png"]


def test_the_sources_are_found_in_the_columns_of_a_table_and_of_a_data_set(job):
    import datasets

    lay_out("{name}{kind}.png")
    rows = [{"target": f"{name}after.png", "who": f"{name}person.png", "what": f"{name}jacket.png"} for name in NAMES]
    with open("data/pairs.csv", "w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    assert sources_of(job.replace(sources=["who", "what"]))["bafter.png"] == ["bperson.png", "bjacket.png"]

    columns = {kind: [picture(kind, name) for name in NAMES] for kind in SIZES}
    datasets.Dataset.from_dict(columns).to_parquet("set.parquet")
    found = sources_of(job.replace(images="set.parquet", sources=["person", "jacket"]))
    assert found["row 1"] == ["row 1 of person", "row 1 of jacket"]


def test_what_is_missing_or_too_many_is_named(job, models):
    lay_out("{kind}/{name}.png")
    job = job.replace(sources=["person", "jacket"])
    with refused("no_pairs", "hat"):
        train(job, sources=["person", "hat"])
    with refused("too_many_sources", "flux2-klein"):
        train(job, model=models["sd15"])
    Path("data/jacket/b.png").unlink()
    with refused("unusable_picture", "jacket", file="after/b.png"):
        train(job)


@pytest.mark.parametrize("name", EDITORS)
def test_an_edit_resumes_exactly_and_draws_what_the_stock_pipeline_draws(job, name, models, capsys):
    lay_out("{kind}/{name}.png")
    # Sharper attention and open gates, so that the sources' places matter.
    model = tiny_flux.scaled(
        models[name], Path("sharp"), "transformer", {"norm_q.weight": 4, "modulation.linear.weight": 8}
    )
    job = job.replace(
        model=model.absolute(), sources=["person", "jacket"], steps=4, flip=True, batch_size=2, guidance=2
    )
    run = train(job, log := Log(), preview_every=4, caption_dropout=0.3)
    assert "preview_failed" not in log.codes
    train(job, Log(at_step=2), output="broken", caption_dropout=0.3)
    assert identical(run, train(job, output="broken", caption_dropout=0.3))
    assert distance(run, train(job, output="apart", caption_dropout=0.3, micro_batch=1)) < 0.02

    sources = [Image.open("data/person/a.png"), Image.open("data/jacket/a.png").resize((64, 64))]
    [found] = run.sample("dress them", 1, source=sources, on_event=Log())
    pipe = tiny.stock(job.model, run.weights)
    assert pixel_gap(found, tiny.stock_picture(pipe, "dress them", 0, run.job, image=sources, width=64, height=64)) <= 1
    assert pixel_gap(found, run.sample("dress them", 1, source=sources[::-1], on_event=Log())[0]) > 1
    with refused("other_number_of_sources"):
        run.sample("dress them", source=sources[0])

    Path("data/jacket/a.png").write_bytes(noise_png(99))
    with refused("photo_changed", file="after/a.png"):
        train(job, steps=6, caption_dropout=0.3)


def test_the_panel_the_command_and_the_score_take_every_source(job, capsys):
    lay_out("{kind}/{name}.png")
    run = train(job, sources=["person", "jacket"])
    files = ["data/person/a.png", "data/jacket/a.png"]
    [expected] = run.sample(None, 1, source=files, on_event=Log())
    printed = command(capsys, "sample", run.path, "--source", files[0], "--source", files[1], "--count", 1, "--json")
    assert pixel_gap(Image.open(printed[1]["images"][0]), expected) == 0
    panel = SamplePanel(run)
    [second] = panel.references.children
    panel.source.path.value, second.path.value = files
    assert "jacket" in second.heading.value
    assert "<img" in panel._draw()
    assert run.score(on_event=Log()).verdict


@pytest.mark.parametrize("name", ["qwen-image-2.1", "flux3-klein"])
def test_the_loss_and_its_gradient_are_the_stock_transformers_on_each_row(name, models):
    family = open_family(describe(ModelJob(model=models[name])))
    encoders = {"text_encoder": family.load("text_encoder", torch.float32, HOST)}
    captions = ["a ball", "a photo of sks ball " * 5]
    text = family.join_texts([family.encode_text(encoders, family.tokenize([caption])) for caption in captions])
    torch.manual_seed(0)
    latents = torch.randn(2, 4, 4, 6, requires_grad=True)
    noise = torch.randn(2, 4, 4, 6)
    levels = torch.tensor([0.2, 0.7])
    family.timestep_shift = 1.0 if name == "qwen-image-2.1" else None
    noised = family.add_noise(latents, noise, levels)
    denoiser = family.load("transformer", torch.float32, HOST)
    loss = (
        (family.predict(denoiser, noised.latents, noised.timesteps, Conditioning(text, None)) - noised.target)
        .square()
        .sum()
    )

    pipe = tiny.stock(models[name])
    shift = 1.0 if name == "qwen-image-2.1" else 6.93
    expected = 0
    for row, caption in enumerate(captions):
        sigma = shift * levels[row : row + 1] / (1 + (shift - 1) * levels[row : row + 1])
        noisy = ((1 - sigma) * latents[row] + sigma * noise[row])[None]
        expected += (_stock_velocity(pipe, caption, noisy, sigma) - (noise[row] - latents[row])).square().sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, latents)[0] for one in (loss, expected)), atol=1e-4, rtol=1e-4
    )


def _stock_velocity(pipe, caption, noisy, sigma):
    if hasattr(pipe, "processor"):
        states, _, slots = pipe.encode_prompt(caption)
        slots = torch.cat([slots, slots.new_ones(1, 6)], 1)
        tokens = pipe.transformer(noisy.flatten(2).mT, states, sigma, [[(1, 4, 6)]], slots).sample
        return tokens[:, -24:].mT.reshape(noisy.shape)
    from diffusers.modular_pipelines.flux3 import before_denoise, encoders

    states = encoders.Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds(pipe.text_encoder, pipe.tokenizer, caption)
    text_ids = before_denoise.Flux3TextRoPEInputsStep._prepare_text_ids(states)
    patches = torch.nn.functional.pixel_unshuffle(noisy, 2).flatten(2).mT
    tokens = pipe.transformer(patches, states, sigma, before_denoise._prepare_image_ids(2, 3, 0.5), text_ids).sample
    return torch.nn.functional.pixel_shuffle(tokens.mT.reshape(1, 16, 2, 3), 2)

"""Jobs with pairs, from the first step to the Hub."""

import re
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from support import tiny
from support.helpers import Log, command, identical, noise_png, pixel_gap, refused, train, write_files

import nbtrain
from nbtrain import Job, UserError, events
from nbtrain.core import pictures
from nbtrain.models.describe import describe
from nbtrain.models.header import read_header
from nbtrain.practice import pairs
from nbtrain.scoring.closeness import psnr
from nbtrain.settings.job import ModelJob
from nbtrain.worker.devices import HOST
from nbtrain.worker.encoding import to_pixels
from nbtrain.worker.families import flow, open_family
from nbtrain.worker.families.values import Conditioning
from nbtrain.worker.profiling.trace import trace_step
from nbtrain.worker.training.draws import Draws

pytestmark = pytest.mark.usefixtures("inline")
FAMILIES = ["sd15", "flux2-klein"]


@pytest.fixture
def paired(models):
    def make(family="sd15", **settings):
        files = {f"before/{index}.png": noise_png(10 + index, (48, 32)) for index in range(6)}
        write_files("data", files | {f"after/{index}.png": noise_png(index, (96, 64)) for index in range(6)})
        short = {"steps": 2, "sample_steps": 2, "preview_every": 0, "learning_rate": 1e-2, "optimizer": "adamw"}
        places = {"images": "data/after", "sources": "data/before", "output": "run"}
        return Job(**{"model": models[family], "prompt": "make it red", **places, **short} | settings)

    return make


@pytest.fixture
def source():
    return Image.open(write_files(".", {"source.png": noise_png(7, (96, 64))}) / "source.png")


def drawn(run, source, prompt="make it red", **options):
    return run.sample(prompt, count=1, seed=3, source=source, size=source.size, on_event=Log(), **options)[0]


def stock_picture(pipe, job, source, **options):
    return tiny.stock_picture(pipe, job.prompt, 3, job, image=source, **options)


def test_a_widened_unet_starts_as_the_plain_one(paired):
    plain, widened = (open_family(describe(paired(sources=sources).anchored())) for sources in ("off", "auto"))
    latents, source = torch.randn(2, 1, 4, 8, 8)
    given = Conditioning({"states": torch.randn(1, 77, 16)}, None, source)
    torch.testing.assert_close(
        *(
            one.predict(one.load("unet", torch.float32, HOST), latents, torch.tensor([9]), given)
            for one in (plain, widened)
        )
    )


def test_a_plain_base_is_trained_whole_and_its_export_equals_the_stock_pipeline(paired, source):
    run = train(paired())
    pipe = tiny.stock(run.weights)
    assert (run.job.method, type(pipe)) == ("full", diffusers.StableDiffusionInstructPix2PixPipeline)
    assert pipe.unet.conv_in.weight[:, 4:].abs().mean() > 1e-3
    assert pixel_gap(drawn(run, source), stock_picture(pipe, run.job, source)) <= 1
    guided = drawn(run, source, guidance=3, source_guidance=2)
    assert pixel_gap(guided, stock_picture(pipe, run.job, source, guidance_scale=3, image_guidance_scale=2)) <= 1
    assert min(pixel_gap(drawn(run, source), other) for other in (guided, drawn(run, source.rotate(180)))) > 2


@pytest.mark.parametrize("layout", ["folder", pytest.param("single_file", marks=pytest.mark.slow)])
def test_a_base_that_has_the_channels_takes_a_lora(paired, source, layout):
    first = train(paired(output="first"))
    base = {"model": first.export(layout=layout), "config_from": first.weights if layout == "single_file" else None}
    run = train(paired(**base))
    assert (run.job.method, run.job.guidance, run.job.source_dropout) == ("lora", 7.5, 0.05)
    assert pixel_gap(drawn(run, source), stock_picture(tiny.stock(first.weights, run.weights), run.job, source)) <= 1
    assert pixel_gap(drawn(run, source), drawn(run, source, base=True)) > 2
    with refused("invalid_setting", "sources", "degrade", setting="model"):
        nbtrain.check(paired(sources=None, **base))


def test_klein_is_given_the_source_as_in_the_stock_pipeline(paired, source, models):
    family = open_family(describe(paired("flux2-klein").anchored()))
    pipe = tiny.stock(models["flux2-klein"])
    calls = []
    pipe.transformer.register_forward_hook(lambda _, __, given, out: calls.append((given, out[0])), with_kwargs=True)
    pipe(prompt="a", image=source, num_inference_steps=1, guidance_scale=1)
    [(given, expected)] = calls
    (latents, _) = family.encode_images(pipe.vae, to_pixels(source))
    own = slice(flow.patch_count(latents))
    denoiser = family.load("transformer", torch.float32, HOST)

    def predicted(source):
        noisy = flow.from_patches(given["hidden_states"][:, own], latents)
        text = given["encoder_hidden_states"]
        return flow.to_patches(
            family.predict(denoiser, noisy, given["timestep"], Conditioning({"states": text}, None, source))
        )

    torch.testing.assert_close(predicted(latents), expected[:, own])
    assert (predicted(latents.flip(3)) - expected[:, own]).abs().max() > 1e-4


def test_klein_equals_the_stock_pipeline(paired, source, models):
    run = train(paired("flux2-klein", learning_rate=0.05))
    expected = stock_picture(tiny.stock(models["flux2-klein"], run.weights), run.job, source)
    assert pixel_gap(drawn(run, source), expected) <= 1
    assert pixel_gap(expected, drawn(run, source, base=True)) > 2
    lora = nbtrain.Lora(run.weights, models["flux2-klein"])
    assert pixel_gap(drawn(lora, source, prompt=run.job.prompt, steps=2), expected) <= 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_resumes_exactly_but_not_with_another_source(paired, family):
    job = paired(family, steps=4, flip=True)
    assert train(job, Log(at_step=1)).step == 2
    kept = Path("data/before/0.png").read_bytes()
    write_files("data", {"before/0.png": noise_png(99, (48, 32))})
    with refused("photo_changed", "0.png: its source"):
        train(job)
    write_files("data", {"before/0.png": kept})
    assert identical(train(job), train(job, output="unbroken"))


@pytest.mark.parametrize(("images", "sources"), [("data/after", "auto"), ("data/after", "before"), ("data", "auto")])
@pytest.mark.slow
def test_a_mirrored_run_keeps_both_sides(paired, images, sources):
    job = paired(images=images, sources=sources, mirror=True, steps=3)
    train(job, Log(at_step=1))
    shutil.rmtree("data/before" if sources == "before" else "data")
    assert len(nbtrain.check(job).photos) == 6
    run = train(job)
    assert (run.resumed_from, run.step, run.job.objective.takes_source, run.score(on_event=Log()).rows[0].step) == (
        2,
        3,
        True,
        0,
    )


def test_held_out_pairs_are_never_drawn_and_some_draws_have_no_source(paired, monkeypatch):
    seen = []
    step = Draws.step
    monkeypatch.setattr(Draws, "step", lambda *given: (seen.extend(draws := step(*given)), draws)[1])
    job = paired().replace(epochs=4, batch_size=2, held_out=2, source_dropout=0.4)
    assert train(job).step == 8
    report = nbtrain.check(job)
    assert {draw.photo for draw in seen} == set(report.photos) - set(report.held_out)
    assert {draw.caption for draw in seen if draw.drops_inputs} == {""}


def test_previews_scores_and_comparisons_show_source_result_and_truth(paired):
    job = paired(steps=3, preview_every=3, checkpoint_every=1, held_out=2)
    log = Log()
    run = train(job, log)
    report = nbtrain.check(job)
    pair = report.held_out[0]
    [preview, _] = run.previews
    (width, height) = pair.bucket
    source = report.source_crop(pair)
    truth = report.crop(pair)
    assert pixel_gap(preview.crop((0, 0, width, height)), source) == 0
    assert pixel_gap(preview.crop((preview.width - width, 0, preview.width, height)), truth) == 0
    assert len(log.of(events.Validation)) == 1

    scores = run.score(count=1, on_event=Log())
    results = [
        run.sample(None, count=1, step=step, source=source, size=source.size, on_event=Log())[0] for step in run.steps
    ]
    assert [row.psnr for row in scores.rows] == pytest.approx([psnr(one, truth) for one in (source, *results)])
    assert (run.steps, nbtrain.Run("run").best, scores.verdict) == ([1, 2, 3], None, "undertrained")
    assert run.compare(on_event=Log()).height > 5 * 128
    comparison = nbtrain.compare([(run, 1), (run, 3)], on_event=Log())
    assert "on 2 held-out pairs" in comparison.verdict and comparison.to_json()["runs"][0]["scores"]["psnr"] > 0


def test_the_result_has_the_sources_shape(paired, job, source, capsys):
    run = train(paired(sources=None, degrade=4))

    def size(picture, **options):
        return run.sample(None, count=1, source=picture, on_event=Log(), **options)[0].size

    assert (size(source.resize((6, 4))), size("source.png"), size(source, size=64)) == ((24, 16), (40, 24), (80, 56))
    assert {size(source.convert(mode), size="32x32") for mode in ("RGBA", "L", "P", "CMYK")} == {(32, 32)}
    code, result, said = command(capsys, "sample", "run", "--source", "source.png", "--count", 1)
    assert "size=64" in said
    assert (code, Image.open(result["images"][0]).size) == (0, (40, 24))
    for mistake, words in (
        (None, "--source"),
        ("none.png", "cannot be read"),
        ([source, source], "source"),
        (b"x", "source:"),
    ):
        with pytest.raises(UserError, match=words):
            size(mistake)
    plain = train(job, steps=1, output="plain")
    with refused("takes_no_source"):
        drawn(plain, source)
    with refused("different_objectives"):
        nbtrain.compare([run, plain])


@pytest.mark.parametrize("family", FAMILIES)
def test_neither_side_of_a_pair_is_published_and_the_cards_code_runs(paired, family, source, hub, models):
    hub.publish("maker/base", models[family])
    run = train(paired(family, model="maker/base", preview_every=1))
    sample = run.sample(None, count=1, source=source, on_event=Log())
    pushed = run.push("me/edit", on_event=Log())
    assert not [name for name in pushed.files if name.endswith(".png")]
    files = hub.repos["me/edit"].files
    assert not any(str(Path.cwd()).encode() in content for content in files.values())
    assert run.weights.is_dir() or not any("thumbnail" in key for key in read_header(run.weights).metadata)
    with refused("pair_in_gallery"):
        run.push("me/edit", gallery=run.previews, dry_run=True)
    assert "images/0.png" in run.push("me/edit", gallery=sample, dry_run=True).files
    assert "source.png" not in str(pictures.notes(sample.paths[0]))

    card = files["README.md"].decode()
    assert "pipeline_tag: image-to-image" in card and "Trigger" not in card
    code = re.search("(?s)```python\n(.*?)```", card)[1].replace("image=source", "image=source, num_inference_steps=2")
    exec(code, names := {})
    assert names["image"].size == (run.record.resolution,) * 2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_card(paired, family, source, card):
    run = train(paired(family, preview_every=2, guidance=2), log := Log())
    assert ("failed" not in log.text, len(run.previews), drawn(run, source).size) == (True, 1, source.size)


def test_the_plan_counts_the_sources_tokens_and_fits_a_t4():
    job = ModelJob(model="flux2-klein", resolution=512, gradient_checkpointing=True)
    plain = nbtrain.plan(job, "T4")
    paired = nbtrain.plan(job.replace(degrade=4), "T4")
    assert paired.fits and paired.peak_gib > plain.peak_gib and paired.minutes > 1.5 * plain.minutes
    assert nbtrain.plan(Job(model="sd15", images="photos", output="run", degrade=4), "T4").fits


@pytest.mark.slow
def test_kleins_plan_is_within_5_percent_of_a_trace():
    plan = nbtrain.plan(Job(model="flux2-klein", images="photos", output="run", degrade=4), "T4")
    assert plan.peak_gib == pytest.approx(trace_step(plan.job, plan.planner.base, plan.setup), rel=0.05)


@pytest.mark.slow(takes_minutes=True)
def test_the_practice_model_turns_day_into_night_around_the_same_toy():
    run = train(nbtrain.practice_pairs(".", "night"), preview_every=0)
    new = range(pairs.COUNT, pairs.COUNT + 40)
    assert sum(
        pairs.is_night_around_its_toy(drawn(run, pairs.by_day(one), run.job.prompt), one) for one in new
    ) >= 0.8 * len(new)
    assert not any(pairs.is_night_around_its_toy(pairs.by_day(one), one) for one in new[:5])

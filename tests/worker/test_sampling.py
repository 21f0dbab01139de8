"""Samplers, picture to picture, a second pass and prompt weights, held against stock diffusers."""

import diffusers
import pytest
import torch
from PIL import Image
from support import tiny
from support.helpers import Log, command, pixel_gap, quadrants, refused, train

import nbtrain
from nbtrain.core import pictures
from nbtrain.core.prompt_weights import Phrase, WeightedPrompt, escaped, read_weights
from nbtrain.data.tokens import prompt_warnings
from nbtrain.models.describe import describe
from nbtrain.settings.samplers import SAMPLERS

pytestmark = pytest.mark.usefixtures("inline")
PROMPT = "a photo of sks ball"
MULTISTEP = diffusers.DPMSolverMultistepScheduler
SDE = {"algorithm_type": "sde-dpmsolver++"}
STOCK = {
    "DPM++ 2M": (MULTISTEP, {}),
    "DPM++ 2M Karras": (MULTISTEP, {"use_karras_sigmas": True}),
    "dpmpp_2m_sde": (MULTISTEP, SDE),
    "DPM++ 2M SDE Karras": (MULTISTEP, SDE | {"use_karras_sigmas": True}),
    "Euler": (diffusers.EulerDiscreteScheduler, {}),
    "euler_ancestral": (diffusers.EulerAncestralDiscreteScheduler, {}),
    "DDIM": (diffusers.DDIMScheduler, {}),
    "uni_pc": (diffusers.UniPCMultistepScheduler, {}),
    "Heun": (diffusers.HeunDiscreteScheduler, {}),
    "LCM": (diffusers.LCMScheduler, {}),
}


@pytest.fixture
def job(job):
    return job.replace(steps=1, learning_rate=0.02, sample_steps=4)


def draw(run, prompt=PROMPT, **options):
    return run.sample(prompt, 1, seed=3, on_event=Log(), **options)[0]


def stock_draw(pipe, run, **options):
    settings = {"num_inference_steps": 4, "guidance_scale": run.job.guidance}
    return pipe(generator=torch.Generator().manual_seed(3), **settings, **options).images[0]


def test_every_sampler_draws_and_redraws_as_stock_diffusers_does(job):
    run = train(job)
    pipe = tiny.stock(nbtrain.practice_model(), run.weights)
    redraw = diffusers.StableDiffusionImg2ImgPipeline(**pipe.components, requires_safety_checker=False)
    config = diffusers.DDIMScheduler.load_config(nbtrain.practice_model() / "scheduler")
    image = quadrants(size=(64, 64))
    names = set()
    for name, (scheduler, options) in STOCK.items():
        pipe.scheduler = scheduler.from_config(config, **options)
        redraw.scheduler = scheduler.from_config(config, **options)
        # The second of a batch, whose noise must not depend on the first.
        ours = run.sample(PROMPT, 2, seed=2, sampler=name, on_event=Log())[1]
        assert pixel_gap(ours, stock_draw(pipe, run, prompt=PROMPT)) <= 1, name
        theirs = stock_draw(redraw, run, prompt=PROMPT, image=image, strength=0.75)
        assert pixel_gap(draw(run, sampler=name, image=image, denoise=0.75), theirs) <= 1, name
        names.add(ours.info["sampler"])
    assert names == SAMPLERS.keys()


@pytest.mark.parametrize("family", ["sdxl", "flux1"])
def test_a_second_pass_is_stock_picture_to_picture_on_the_enlarged_first(job, models, family):
    run = train(job, model=models[family], sampler="euler")
    pipe = tiny.stock(models[family], run.weights)
    redraw = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    size = {"width": 96, "height": 48}
    if family == "sdxl":
        redraw.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
        size = {}
    enlarged = draw(run, size=(64, 32)).resize((96, 48), Image.Resampling.LANCZOS)
    theirs = stock_draw(redraw, run, prompt=PROMPT, image=enlarged, strength=0.5, **size)
    assert pixel_gap(draw(run, size=(64, 32), hires=1.5), theirs) <= 1 < pixel_gap(enlarged, theirs)


def test_what_cannot_be_drawn_is_refused_by_name(job, models, capsys):
    run = train(job)
    with refused("denoise_alone"):
        draw(run, denoise=0.3)
    with refused("no_steps_left"):
        draw(run, hires=2, denoise=0.1)
    with refused("over_the_limit"):
        draw(run, size=2048, hires=3)
    code, _, errors = command(capsys, "sample", run.path, "--prompt", "a", "--sampler", "eular")
    assert (code, "euler a" in errors) == (2, True)
    with refused("euler_only"):
        draw(train(job, model=models["flux1"], output="flux"), sampler="ddim")


@pytest.mark.parametrize(
    ("prompt", "sections"),
    [
        ("a (red) ball", [[("a ", 1), ("red", 1.1), (" ball", 1)]]),
        ("((red)) [ball]", [[("red", 1.21), (" ", 1), ("ball", 1 / 1.1)]]),
        ("(a (red:1.5) ball: 2)", [[("a ", 2), ("red", 3), (" ball", 2)]]),
        ("a (red ball", [[("a ", 1), ("red ball", 1.1)]]),
        ("a BREAK (b)", [[("a ", 1)], [(" ", 1), ("b", 1.1)]]),
    ],
)
def test_weights_are_read_as_in_a1111(prompt, sections):
    expected = tuple(tuple(Phrase(text, pytest.approx(weight)) for text, weight in one) for one in sections)
    assert read_weights(prompt) == WeightedPrompt(expected)


@pytest.mark.parametrize("words", ["saber (fate)", "a smile :) at 12:30)", "BREAKFAST [x] \\o/", ""])
def test_escaped_text_stays_plain_words(words):
    assert read_weights(escaped(words)) == words


def test_weights_and_break_give_what_stock_gives_for_a1111s_embeddings(job):
    run = train(job)
    pipe = tiny.stock(nbtrain.practice_model(), run.weights)
    pipe.scheduler = MULTISTEP.from_config(pipe.scheduler.config)

    def states(text):
        return pipe.encode_prompt(text, "cpu", 1, False)[0].detach()

    plain = states("a red ball")
    weighted = plain.clone()
    weighted[:, 1 + len(pipe.tokenizer.tokenize("a"))] *= 1.4
    assert len(pipe.tokenizer.tokenize("red")) == 1
    weighted *= plain.mean() / weighted.mean()
    embeddings = torch.cat([weighted, states("in the snow")], 1)
    theirs = stock_draw(pipe, run, prompt_embeds=embeddings, negative_prompt_embeds=states("").repeat(1, 2, 1))
    assert pixel_gap(draw(run, "a (red:1.4) ball BREAK in the snow"), theirs) <= 1
    assert pixel_gap(draw(run, "a red ball in the snow"), theirs) > 5


def test_brackets_that_were_trained_as_words_stay_words(job, models):
    run = train(job, model=models["sdxl"], prompt="sks (toy)", trigger="sks", preview_every=1)
    as_trained = run.sample("sks (toy)", 1, on_event=Log())[0]
    assert pixel_gap(as_trained, run.previews[0]) <= 1
    assert pixel_gap(draw(run, "sks (toy) a"), draw(run, "sks \\(toy\\) a")) == 0
    assert pixel_gap(draw(run, "(toy:1.8) a"), draw(run, "toy a")) > 0


@pytest.mark.parametrize("train_text_encoder", [False, True])
def test_a_preview_follows_kohyas_options(job, train_text_encoder):
    line = "a (red:1.3) ball --n a box, (blue) --w 96 --h 48 --s 3 --l 5.5 --d 7 --ar 2"
    run = train(job, log := Log(), preview_every=1, preview_prompts=[line], train_text_encoder=train_text_encoder)
    options = {"negative_prompt": "a box, (blue)", "size": (96, 48), "steps": 3, "guidance": 5.5}
    [sample] = run.sample("a (red:1.3) ball", 1, seed=7, on_event=Log(), **options)
    assert pixel_gap(sample, run.previews[0]) <= 1
    assert pictures.notes(run.previews.paths[0])["prompt"] == "a (red:1.3) ball"
    assert "--ar" in log.text_of("unknown_preview_option")


def test_a_wrong_preview_option_is_refused_and_a_large_one_is_planned_for(job):
    with refused("invalid_preview_option", "--w", "wide"):
        nbtrain.check(job.replace(preview_prompts=["a ball --w wide"]))
    job = job.replace(model="sd15", preview_every=100)
    large = job.replace(preview_prompts=["a ball --w 1024 --h 1024"])
    assert nbtrain.plan(large, "T4").stages["previews"] > nbtrain.plan(job, "T4").stages["previews"] + 1


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        ("(sks:1,4) ball", 1),
        ("(sks:1.4 ball", 1),
        ("(sks:100)", 1),
        ("a ball --n blurry", 1),
        ("(a:1.4) [b] :) \\(", 0),
    ],
)
def test_a_likely_slip_in_a_prompt_gets_a_warning(job, prompt, count):
    assert len(prompt_warnings([prompt], describe(job), job)) == count

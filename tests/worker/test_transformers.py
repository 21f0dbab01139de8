"""The large transformers compute what their stock pipelines compute, and everything else works for them."""

import math
import re
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from nbtrain_widgets import SamplePanel
from PIL import Image
from support import tiny, tiny_flux
from support.helpers import Log, distance, encoded, identical, pixel_gap, refused, tensors, train, write_files

import nbtrain
from nbtrain import Job, events
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.models.describe import describe
from nbtrain.planning import hardware
from nbtrain.publishing.card import model_card
from nbtrain.runs.record import BaseRecord, diffusers_twin
from nbtrain.settings.job import ModelJob
from nbtrain.worker import tensorfiles
from nbtrain.worker.context import Context
from nbtrain.worker.devices import HOST
from nbtrain.worker.families import open_family
from nbtrain.worker.families.family import Family
from nbtrain.worker.families.values import Conditioning

NAMES = [name if name == "flux2-klein" else pytest.param(name, marks=pytest.mark.slow) for name in tiny.TRANSFORMERS]
pytestmark = [pytest.mark.parametrize("name", NAMES), pytest.mark.usefixtures("inline")]
PROMPT = "a photo of sks ball, 犬!"
SIZE = {"width": 64, "height": 64}
BILLIONS = {
    "flux2-klein": [3.88, 4.02],
    "flux1": [11.90, 4.76],
    "z-image": [6.15, 4.02],
    "anima": [1.96, 0.60, 0.13],
    "krea2": [12.82, 4.02],
    "qwen-image-2.1": [7.12, 8.14],
    "flux3-klein": [5.54, 4.02],
}
GUIDANCE = {"flux1": 3.5, "krea2": 4.5, "z-image": 5, "qwen-image-2.1": 1, "flux3-klein": 3.5}
LICENCES = {
    "flux1": "flux-1-dev-non-commercial-license",
    "anima": "circlestone-labs-non-commercial-license",
    "krea2": "krea-2-community-license",
    "qwen-image-2.1": "qwen-research-license",
    "flux3-klein": "flux-kommunity-license",
}


@pytest.fixture
def job(job, models, name):
    return job.replace(model=models[name], steps=2, learning_rate=1e-2, num_class_images=2)


def opened(model):
    return open_family(describe(ModelJob(model=model)))


def conditioning(family, storage="plain"):
    encoders = {part: family.load(part, torch.float32, HOST, storage) for part in family.base.spec.text_encoders}
    return family.encode_text(encoders, family.tokenize([PROMPT]))


def test_the_presets_have_the_published_sizes(name):
    family = opened(name)
    counts = [
        sum(map(torch.numel, family.empty(part, torch.float16).parameters())) for part in family.spec.streamed_parts
    ]
    assert [round(count / 1e9, 2) for count in counts] == BILLIONS[name]


@pytest.mark.parametrize(
    "settings", [{}, {"guidance": 0}, {"negative_prompt": "a box, " * 9}, {"prompt": "a b " * 200}]
)
def test_the_base_draws_what_the_stock_pipeline_draws(job, name, settings):
    if name == "flux1" and "negative_prompt" in settings:
        pytest.skip("it takes none")
    if name in ("qwen-image-2.1", "flux3-klein") and "prompt" in settings:
        settings = {"prompt": "a b " * 100 + "c"}  # their pipelines read more than nbtrain's 500 tokens
    run = train(job, steps=1)
    settings = {"prompt": PROMPT, "guidance": 2.5} | settings
    [picture] = run.sample(count=1, seed=5, base=True, size=(96, 64), on_event=Log(), **settings)
    pipe = tiny.stock(job.model)
    prompt = settings.pop("prompt")
    guidance = settings.pop("guidance")
    if name in ("flux2-klein", "anima", "flux3-klein"):
        guidance = max(1, guidance)
    if name == "flux2-klein" and settings:
        settings = {"negative_prompt_embeds": pipe.encode_prompt(settings["negative_prompt"], HOST)[0]}
    options = {"width": 96, "height": 64, "guidance_scale": guidance}
    assert pixel_gap(picture, tiny.stock_picture(pipe, prompt, 5, run.job, **options, **settings)) <= 1


@pytest.mark.parametrize("tile", [0, 32])
def test_a_picture_goes_through_the_vae_as_in_stock(name, models, tile):
    family = opened(models[name])
    pixels = torch.rand(1, 3, 80, 48) * 2 - 1
    if name == "qwen-image-2.1":
        tile *= 2
    vae, stock = (
        family.set_tile(one, tile) for one in (family.load("vae", torch.float32, HOST), tiny.stock(models[name]).vae)
    )
    latents, deviation = family.encode_images(vae, pixels)
    if name == "qwen-image-2.1":
        pixels = torch.cat([pixels, torch.ones(1, 1, 80, 48)], 1)
    posterior = stock.encode(pixels[:, :, None] if hasattr(stock, "z_dim") else pixels).latent_dist
    expected = stock.decode(posterior.mean + posterior.std).sample.reshape(pixels.shape).clamp(-1, 1)
    if name == "qwen-image-2.1":  # on white
        expected = 1 + (expected[:, :3] - 1) * (expected[:, 3:] + 1) / 2
    assert latents.shape[1:] == family.base.latent_shape(48, 80)
    torch.testing.assert_close(family.decode(vae, latents + deviation).clamp(-1, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"targets": "all", "dora": True}])
def test_seeded_samples_and_the_file_are_the_same_in_stock_diffusers(job, name, settings):
    run = train(job, alpha=10, steps=3, learning_rate=0.05, sample_steps=3, preview_every=3, **settings)
    pipe = tiny.stock(job.model)
    options = {"width": 64, "height": 32}
    before = run.sample(PROMPT, 2, seed=3, base=True, size=(64, 32), on_event=Log())
    for index, picture in enumerate(before):
        assert pixel_gap(picture, tiny.stock_picture(pipe, PROMPT, 3 + index, run.job, **options)) <= 1
    pipe.load_lora_weights(diffusers_twin(run.weights) if settings else run.weights)
    [after] = run.sample(PROMPT, 1, seed=3, size=(64, 32), on_event=Log())
    assert pixel_gap(after, tiny.stock_picture(pipe, PROMPT, 3, run.job, **options)) <= 1
    assert pixel_gap(after, before[0]) > 5
    assert pixel_gap(run.previews[0], tiny.stock_picture(pipe, job.prompt, 0, run.job, **SIZE)) <= 1
    prefix = "diffusion_model" if name in ("anima", "flux3-klein") else "transformer"
    assert all(re.fullmatch(prefix + r"\..+\.(lora_[AB]\.weight|dora_scale)", key) for key in tensors(run.weights))


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.slow
def test_the_loss_falls_on_a_fixed_batch(job, quantize):
    log = Log()
    train(job, log, steps=30, preview_every=1, sample_steps=1, targets="all", quantize=quantize, checkpoint_every=0)
    losses = [event.loss for event in log.of(events.Validation)]
    assert losses[-1] < 0.97 * losses[0]


def test_buckets_captions_prior_and_resume(job, name, monkeypatch):
    shapes = {"wide": (150, 64), "tall": (70, 100), "square": (64, 64)}
    files = {f"{key}.png": encoded(Image.effect_noise(size, 50)) for key, size in shapes.items()}
    write_files("mixed", files | {"wide.txt": "sks " + "a b " * 200, "tall.txt": "sks " + "a " * 100})
    job = job.replace(images="mixed", class_prompt="a ball", steps=4, batch_size=2, quantize="nf4", ema=True)
    report = nbtrain.check(job)
    if name != "qwen-image-2.1":  # its sides are multiples of 32
        assert {photo.bucket for photo in report.photos} == {(80, 48), (48, 80), (64, 64)}
    assert [file for file, remark in report.warnings if "cut off after 5" in remark] == ["wide.png"]

    loaded = []
    alive = []
    load = Family.load

    def noted(self, part, *arguments):
        alive.append((part, {other for other, module in loaded if module()}))
        loaded.append((part, weakref.ref(module := load(self, part, *arguments))))
        return module

    monkeypatch.setattr(Family, "load", noted)
    whole = train(job)
    assert alive[0] == ("text_encoder", set())
    assert [others for part, others in alive if part == "transformer"] == [set(), set()]
    assert whole.class_images == {"generated": 2, "reused": 0}
    train(job, Log(at_step=2), output="broken", gradient_checkpointing=True)
    assert identical(whole, train(job, output="broken"))
    restarted = train(job, output="from-file", init_lora=whole.weights, alpha=8, steps=1, learning_rate=1e-9, ema=False)
    assert distance(whole, restarted) < 1e-4


def test_fp32_keeps_16_bit_weights(name, models, tmp_path):
    torch.nn.Module.to(pipe := tiny.stock(models[name]).transformer, torch.bfloat16)
    folder = tiny_flux.scaled(models[name], tmp_path / "half", "transformer", {})
    next((folder / "transformer").glob("*.safetensors")).unlink()
    pipe.save_pretrained(folder / "transformer", max_shard_size="40KB")
    family = opened(folder)
    denoiser = family.load("transformer", torch.float32, HOST)
    plain = family.build("transformer")
    plain.load_state_dict(pipe.state_dict())
    assert {weight.dtype for key, weight in denoiser.named_parameters() if "stored" in key} == {torch.bfloat16}
    latents = torch.randn(1, 4, 4, 6, requires_grad=True)
    gradients = []
    for model in (denoiser, plain):
        prediction = family.predict(model, latents, torch.tensor([0.4]), Conditioning(conditioning(family), None))
        gradients.append(torch.autograd.grad(prediction.square().sum(), latents)[0])
    torch.testing.assert_close(*gradients)


def test_a_hub_model_gets_its_familys_defaults_and_a_card_with_its_licence(job, name, hub):
    hub.publish("owner/tuned", Path(job.model))
    run = train(Job(model="owner/tuned", images=job.images, prompt=job.prompt, output="hub", steps=1, preview_every=0))
    preset = ModelJob(model=name)
    assert (run.job.guidance, run.job.rank, run.job.alpha) == (preset.guidance, preset.rank, preset.rank)
    assert math.isclose(preset.guidance, GUIDANCE.get(name, 4))
    assert preset.rank == {"flux1": 16, "qwen-image-2.1": 16}.get(name, 32)
    run.push("me/flux")
    assert "flux.safetensors" in hub.repos["me/flux"].files
    record = run.record.model_copy(
        update={"base": BaseRecord.of(replace(base := describe(preset), terms=base.spec.terms))}
    )
    card = model_card(record, "me/flux", run.weights.name, 1, {})
    header = yaml.safe_load(card.split("---")[1])
    licence = ("other", LICENCES[name]) if name in LICENCES else ("apache-2.0", None)
    assert (header["license"], header.get("license_name")) == licence
    assert "A1111" not in card
    assert run.record.base.licence is None  # it states none of its own


def test_what_these_families_cannot_do_is_refused_first(job, name):
    multiple = "32" if name == "qwen-image-2.1" else "16"
    for settings, *expected in (
        ({"method": "full"}, "too_large_to_train_whole", 'method = "lora"'),
        ({"train_text_encoder": True}, "untrainable_text_encoder", "train_text_encoder"),
        ({"resolution": 72}, "size_not_a_multiple", multiple),
        ({"prediction_type": "epsilon"}, "fixed_prediction_type", "prediction_type"),
    ):
        with refused(*expected):
            train(job, **settings)
    config = tiny_flux.scaled(job.model, Path("small"), "vae", {}) / "transformer/config.json"
    config.write_text(config.read_text().replace("{", '{"quantization_config": {"load_in_8bit": true},', 1))
    with refused("already_quantized"):
        train(job, model="./small")
    assert not Path(job.output).exists()
    run = train(job, steps=1)
    with refused("size_not_a_multiple", multiple):
        run.sample("a ball", size=(64, 40))
    if name == "flux1":
        with refused("takes_no_negative_prompt"):
            run.sample("a ball", negative_prompt="a box")


def test_new_prompts_read_the_text_encoder_once_as_far_as_ram_allows(job, name, monkeypatch):
    run = train(job, steps=1)
    reads = []
    read = tensorfiles.read_tensor
    part = "text_encoder_2" if name == "flux1" else "text_encoder"
    monkeypatch.setattr(
        tensorfiles, "read_tensor", lambda file, *rest: reads.append(file.parent.name) or read(file, *rest)
    )

    def reads_for(*prompts):
        nbtrain.release()
        shutil.rmtree("cache/text")
        counts = []
        for prompt in prompts:
            reads.clear()
            [picture] = run.sample(prompt, 1, on_event=Log())
            counts.append(reads.count(part))
        return counts, picture.tobytes()

    roomy, picture = reads_for("a first prompt", "a second one")
    assert (roomy[0] > 0, roomy[1]) == (True, 0)
    monkeypatch.setattr(hardware, "available_ram_gib", lambda: 1.0)
    tight, same = reads_for("a first prompt", "a second one")
    assert (tight[1] > 0, same) == (True, picture)


def test_the_empty_prompt_is_encoded_only_where_it_is_used(job, name, monkeypatch):
    captions = []
    tokens = Context.tokens
    monkeypatch.setattr(Context, "tokens", lambda self, caption: captions.append(caption) or tokens(self, caption))
    train(job, class_prompt="a ball", preview_every=2).sample("a new prompt", 1, on_event=Log())
    assert captions.count("") == (0 if name == "flux1" else 1)
    assert train(job, output="dropout", caption_dropout=0.9).finished
    assert captions.count("") == 1


@pytest.mark.slow
def test_the_fast_recipe_with_masks_resumes_exactly(job):
    picture = Image.merge(
        "RGBA", [*[Image.effect_noise((64, 64), 50)] * 3, Image.linear_gradient("L").resize((64, 64))]
    )
    write_files(
        "cut-out", {"a.png": encoded(picture), "b.png": encoded(picture.rotate(90)), "b.txt": "sks " + "ab " * 20}
    )
    job = job.replace(images="cut-out", recipe="fast", class_prompt="a ball", num_class_images=0, batch_size=2, steps=4)
    whole = train(job, masks="alpha")
    train(job, Log(at_step=2), output="broken", masks="alpha")
    assert identical(whole, train(job, output="broken", masks="alpha"))
    assert distance(whole, train(job, output="apart", masks="alpha", micro_batch=1)) < 0.01
    assert distance(whole, train(job, output="unmasked")) > 0.05


@pytest.mark.slow
def test_a_lora_is_sampled_on_turbo(job, name, hub, models):
    run = train(job, learning_rate=0.05, quantize="none")  # a preset is planned for its full size
    turbo = FAMILIES[name].turbo
    if not turbo:
        with refused("no_turbo_model"):
            run.sample(PROMPT, turbo=True)
        return
    sibling = models["flux3-distilled"] if name == "flux3-klein" else job.model
    folder = tiny_flux.scaled(sibling, Path("sibling"), "transformer", {".weight": 1.1})
    [index] = folder.glob("*model_index.json")
    index.write_text(index.read_text().replace('"is_distilled": false', '"is_distilled": true'))
    hub.publish(turbo.repo, folder)
    [picture] = run.sample(PROMPT, 1, turbo=True, on_event=Log())
    few = run.job.replace(**turbo.defaults)
    assert pixel_gap(picture, tiny.stock_picture(tiny.stock(folder, run.weights), PROMPT, 0, few, **SIZE)) <= 1
    assert pixel_gap(picture, nbtrain.Lora(run.weights, turbo.repo).sample(PROMPT, 1, on_event=Log())[0]) == 0
    panel = SamplePanel(run)
    panel.turbo.value = True
    assert [panel.numbers[key].value for key in ("steps", "guidance")] == list(turbo.defaults.values())

"""FLUX.1 and FLUX.2 klein compute what their stock pipelines compute, and everything else works for them."""

import itertools
import math
import re
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
import yaml
from PIL import Image
from support import tiny, tiny_flux
from support.helpers import Log, distance, encoded, identical, learned, pixel_gap, tensors, train, write_files

import nbtrain
from nbtrain import Job, UserError, events
from nbtrain.loras.shapes import targeted
from nbtrain.models.describe import describe
from nbtrain.planning import hardware, search
from nbtrain.runs.card import model_card
from nbtrain.runs.record import BaseRecord, diffusers_twin
from nbtrain.worker import tensorfiles
from nbtrain.worker.context import Context
from nbtrain.worker.devices import HOST
from nbtrain.worker.families import flow, klein, open_family
from nbtrain.worker.families.family import Family
from nbtrain.worker.families.values import Conditioning

pytestmark = [pytest.mark.parametrize("name", ["flux2-klein", "flux1"]), pytest.mark.usefixtures("inline")]
PROMPT, SIZE = "a photo of sks ball, 犬!", {"width": 64, "height": 64}


@pytest.fixture
def job(job, models, name):
    return job.replace(model=models[name], steps=2, learning_rate=1e-2, num_class_images=2)


def opened(model):
    return open_family(describe(Job(model=model, images="none", output="none")))


def conditioning(family, storage="plain"):
    encoders = {part: family.load(part, torch.float32, HOST, storage) for part in family.base.spec.text_encoders}
    return family.encode_text(encoders, family.tokenize([PROMPT]))


def test_the_presets_have_the_published_sizes(name):
    family = opened(name)
    parts = {part: family.empty(part, torch.float16) for part in family.base.spec.streamed_parts}
    counts = [sum(weight.numel() for weight in part.parameters()) for part in parts.values()]
    if name == "flux1":
        assert [round(count / 1e9, 2) for count in counts] == [11.90, 4.76]
        layers = map(
            torch.nn.ModuleDict(parts).get_submodule, targeted(family.base, family.base.layers, "attention", False)
        )
        assert 4 * sum(layer.in_features + layer.out_features for layer in layers) == 4_669_440
    else:
        assert counts == [3_875_544_576, 4_022_468_096]


@pytest.mark.parametrize("storage", ["plain", "disk"])
def test_conditioning(name, models, storage):
    ours, pipe = conditioning(opened(models[name]), storage), tiny.stock(models[name])
    theirs = pipe.encode_prompt(prompt=PROMPT, device=HOST)
    torch.testing.assert_close(ours["states"], theirs[0])
    assert name != "flux1" or ours["pooled"].equal(theirs[1])


def test_latents_packing_and_prediction(name, models):
    family, pipe, calls = opened(models[name]), tiny.stock(models[name]), []
    pixels, vae = torch.rand(1, 3, 48, 32) * 2 - 1, family.load("vae", torch.float32, HOST)
    latents, deviation = family.encode_images(vae, pixels)
    posterior = pipe.vae.encode(pixels).latent_dist
    if name == "flux1":
        packed = pipe._pack_latents((posterior.mean - 0.1) * 0.4, *latents.shape)
    else:
        packed = pipe._pack_latents(pipe._encode_vae_image(pixels, None))
    torch.testing.assert_close(flow.to_patches(latents), packed)
    torch.testing.assert_close(
        family.decode(vae, latents + deviation),
        pipe.vae.decode(posterior.mean + posterior.std).sample,
        atol=1e-4,
        rtol=0,
    )

    pipe.transformer.register_forward_hook(lambda _, __, given, out: calls.append((given, out[0])), with_kwargs=True)
    pipe(prompt=PROMPT, height=48, width=32, num_inference_steps=2, guidance_scale=1)
    given, expected = calls[-1]
    denoiser, noisy = (
        family.load("transformer", torch.float32, HOST),
        flow.from_patches(given["hidden_states"], latents),
    )
    prediction = family.predict(denoiser, noisy, given["timestep"], Conditioning(conditioning(family), None))
    torch.testing.assert_close(flow.to_patches(prediction), expected)


@pytest.mark.parametrize(("side", "shift"), [(256, 0.5), (1024, 1.15)])
def test_timesteps_are_logit_normal_with_the_schedulers_shift(name, side, shift):
    family, levels = opened(name), torch.tensor([0, 0.158655, 0.5, 0.841345])
    latents, noise = torch.randn(2, 4, 1, side // 8, side // 8)
    noised = family.add_noise(latents, noise, levels)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    scheduler.set_timesteps(sigmas=torch.tensor([-1.0, 0, 1]).sigmoid().tolist(), mu=shift)
    torch.testing.assert_close(noised.timesteps, torch.cat([torch.zeros(1), scheduler.sigmas[:3]]))
    torch.testing.assert_close(noised.latents[1:], scheduler.scale_noise(latents[1:], scheduler.timesteps, noise[1:]))
    assert noised.target.equal(noise - latents)
    assert family.min_snr_weights(torch.tensor([0.1, 0.5]), 5).tolist() == pytest.approx([0.05, 0.25])


@pytest.mark.parametrize("settings", [{}, {"targets": "all", "dora": True}])
def test_seeded_samples_and_the_file_are_the_same_in_stock_diffusers(job, settings):
    run = train(job, alpha=10, steps=3, learning_rate=0.05, sample_steps=3, preview_every=3, **settings)
    pipe, options = tiny.stock(job.model), {"width": 48, "height": 32}
    before = run.sample(PROMPT, 2, seed=3, base=True, size=(48, 32), on_event=Log())
    for index, picture in enumerate(before):
        assert pixel_gap(picture, tiny.stock_picture(pipe, PROMPT, 3 + index, run.job, **options)) <= 1
    pipe.load_lora_weights(diffusers_twin(run.weights) if settings else run.weights)
    [after] = run.sample(PROMPT, 1, seed=3, size=(48, 32), on_event=Log())
    assert pixel_gap(after, tiny.stock_picture(pipe, PROMPT, 3, run.job, **options)) <= 1
    assert pixel_gap(after, before[0]) > 5
    assert pixel_gap(run.previews[0], tiny.stock_picture(pipe, job.prompt, 0, run.job, **SIZE)) <= 1
    assert all(re.fullmatch(r"transformer\..+\.(lora_[AB]\.weight|dora_scale)", key) for key in tensors(run.weights))


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.slow
def test_the_loss_falls_on_a_fixed_batch(job, quantize):
    log = Log()
    train(job, log, steps=30, preview_every=1, sample_steps=1, targets="all", quantize=quantize, checkpoint_every=0)
    losses = [event.loss for event in log.of(events.Validation)]
    assert losses[-1] < 0.97 * losses[0]


def test_buckets_captions_prior_and_resume(job, monkeypatch):
    shapes = {"wide": (150, 64), "tall": (70, 100), "square": (64, 64)}
    files = {f"{key}.png": encoded(Image.effect_noise(size, 50)) for key, size in shapes.items()}
    write_files("mixed", files | {"wide.txt": "sks " + "a b " * 200, "tall.txt": "sks " + "a " * 100})
    job = job.replace(images="mixed", class_prompt="a ball", steps=4, batch_size=2, quantize="nf4", ema=True)
    report = nbtrain.check(job)
    assert {photo.bucket for photo in report.photos} == {(80, 48), (48, 80), (64, 64)}
    assert [file for file, remark in report.warnings if "cut off after 5" in remark] == ["wide.png"]

    loaded, alive, load = [], [], Family.load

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


def test_half_precision_is_close_and_its_text_encoder_computes_in_fp32(job, name, tmp_path):
    part = "text_encoder_2" if name == "flux1" else "text_encoder"
    factors = {("wi_1.weight", "up_proj.weight"): 1e6, ("wo.weight", "down_proj.weight"): 1e-6}
    job, log = job.replace(model=tiny_flux.scaled(job.model, tmp_path / "hot", part, factors)), Log()
    half = train(job, log, precision="fp16", preview_every=2)
    assert (half.record.plan["precision"], half.record.plan["text_precision"], log.text) == ("fp16", "fp32", "")
    assert distance(train(job, output="full"), half) < 0.3


@pytest.mark.parametrize("class_prompt", [None, "a ball"])
def test_an_overflow_in_fp16_moves_to_the_safer_mode_before_any_work(job, tmp_path, class_prompt):
    hot = tiny_flux.scaled(job.model, tmp_path / "hot", "transformer", {"x_embedder.weight": 2e5})
    job, log, later = job.replace(model=hot, precision="fp16", class_prompt=class_prompt), Log(), Log()
    run = train(job, log)
    [recovery] = log.of(events.Recovered)
    assert "overflows in fp16" in recovery.text
    assert not Log.of(log[: log.index(recovery)], events.Step)
    assert (run.record.plan["precision"], learned(run).isfinite().all()) == ("fp32", True)
    assert identical(run, train(job, output="safe", precision="fp32"))
    assert (train(job, later, steps=3).step, later.of(events.Recovered)) == (3, [])


def test_sampling_moves_to_the_safer_mode_too(job, tmp_path, monkeypatch):
    hot = tiny_flux.scaled(job.model, tmp_path / "hot", "transformer", {"x_embedder.weight": 2e5})
    run, log = train(job, model=hot, steps=1), Log()
    monkeypatch.setattr(search, "usual_precision", lambda hardware: "fp16")
    [picture] = run.sample("a new prompt", 1, on_event=log)
    assert ("overflows in fp16" in log.text, "fault" in picture.info) == (True, False)


def test_the_safer_mode_keeps_16_bit_weights(name, models, tmp_path):
    torch.nn.Module.to(pipe := tiny.stock(models[name]).transformer, torch.bfloat16)
    folder = tiny_flux.scaled(models[name], tmp_path / "half", "transformer", {})
    next((folder / "transformer").glob("*.safetensors")).unlink()
    pipe.save_pretrained(folder / "transformer", max_shard_size="40KB")
    family = opened(folder)
    denoiser, plain = family.load("transformer", torch.float32, HOST), pipe.float()
    assert {weight.dtype for weight in denoiser.parameters() if weight.ndim > 1} == {torch.bfloat16}
    latents, gradients = torch.randn(1, 4, 4, 6, requires_grad=True), []
    for model in (denoiser, plain):
        prediction = family.predict(model, latents, torch.tensor([0.4]), Conditioning(conditioning(family), None))
        gradients.append(torch.autograd.grad(prediction.square().sum(), latents)[0])
    torch.testing.assert_close(*gradients)


def test_a_hub_model_gets_its_familys_defaults_and_a_card_with_its_licence(job, name, hub):
    hub.publish("owner/tuned", Path(job.model))
    run = train(Job(model="owner/tuned", images=job.images, prompt=job.prompt, output="hub", steps=1, preview_every=0))
    preset = Job(model=name, images="none", output="none")
    assert (run.job.guidance, run.job.rank, run.job.alpha) == (preset.guidance, 16, 16)
    assert math.isclose(preset.guidance, 3.5 if name == "flux1" else 4)
    run.push("me/flux")
    assert "flux.safetensors" in hub.repos["me/flux"].files
    record = run.record.model_copy(
        update={"base": BaseRecord.of(replace(base := describe(preset), terms=base.spec.terms))}
    )
    card = model_card(record, "me/flux", run.weights.name, 1, {})
    header = yaml.safe_load(card.split("---")[1])
    licence = ("other", "flux-1-dev-non-commercial-license") if name == "flux1" else ("apache-2.0", None)
    assert (header["license"], header.get("license_name")) == licence
    assert "A1111" not in card
    assert run.record.base.licence is None  # it states none of its own


def test_what_these_families_cannot_do_is_refused_first(job, name):
    for settings, words in (
        ({"method": "full"}, 'method = "lora"'),
        ({"train_text_encoder": True}, "Leave train_text_encoder out"),
        ({"resolution": 72}, "multiple of 16"),
        ({"prediction_type": "epsilon"}, "Leave prediction_type out"),
    ):
        with pytest.raises(UserError, match=words):
            train(job, **settings)
    config = tiny_flux.scaled(job.model, Path("small"), "vae", {}) / "transformer/config.json"
    config.write_text(config.read_text().replace("{", '{"quantization_config": {"load_in_4bit": true},', 1))
    with pytest.raises(UserError, match="already quantised"):
        train(job, model="./small")
    assert not Path(job.output).exists()
    run = train(job, steps=1)
    with pytest.raises(UserError, match="multiple of 16"):
        run.sample("a ball", size=(64, 40))
    with pytest.raises(UserError, match="Choose one of lora"):
        run.export(layout="folder")
    if name == "flux1":
        with pytest.raises(UserError, match="no negative prompt"):
            run.sample("a ball", negative_prompt="a box")


def test_new_prompts_read_the_text_encoder_once_as_far_as_ram_allows(job, name, monkeypatch):
    run, reads, read = train(job, steps=1), [], tensorfiles.read_tensor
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
    captions, tokens = [], Context.tokens
    monkeypatch.setattr(Context, "tokens", lambda self, caption: captions.append(caption) or tokens(self, caption))
    train(job, class_prompt="a ball", preview_every=2).sample("a new prompt", 1, on_event=Log())
    assert captions.count("") == (0 if name == "flux1" else 1)
    assert train(job, output="dropout", caption_dropout=0.9).finished
    assert captions.count("") == 1


def test_the_sampling_shift_is_the_stock_pipelines(name):
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift
    from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

    for side, steps in itertools.product((8, 64, 128, 132, 256), (1, 4, 28, 300)):
        patches = (side // 2) ** 2
        if name == "flux1":
            assert opened(name).shift(torch.empty(1, 16, side, side)) == pytest.approx(calculate_shift(patches))
        else:
            assert klein.sampling_shift(patches, steps) == pytest.approx(compute_empirical_mu(patches, steps))

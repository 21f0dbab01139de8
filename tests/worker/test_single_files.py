"""Every transformer trains and samples from the files that ComfyUI's users have, and is merged into such a file."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file, save_file
from support import quantised_files, tiny
from support.helpers import Log, distance, identical, pixel_gap, refused, train
from support.quantised_files import ERRORS, FORMS, weights_in

import nbtrain
from nbtrain.models.describe import describe
from nbtrain.models.fetch import fetch
from nbtrain.models.weight_names import WeightNames
from nbtrain.settings.job import ModelJob
from nbtrain.worker.devices import HOST
from nbtrain.worker.families import open_family, streaming
from nbtrain.worker.families.packed import plain
from nbtrain.worker.families.storage import PackedLinear
from nbtrain.worker.families.values import Conditioning

pytestmark = pytest.mark.usefixtures("inline")
every_family = pytest.mark.parametrize("name", tiny.TRANSFORMERS)
CONVERTERS = {
    "flux1": converters.convert_flux_transformer_checkpoint_to_diffusers,
    "flux2-klein": converters.convert_flux2_transformer_checkpoint_to_diffusers,
    "flux3-klein": converters.convert_flux3_transformer_checkpoint_to_diffusers,
    "z-image": converters.convert_z_image_transformer_checkpoint_to_diffusers,
    "krea2": converters.convert_krea2_transformer_checkpoint_to_diffusers,
    "qwen-image-2.1": converters.convert_qwen_image21_transformer_checkpoint_to_diffusers,
}


@pytest.fixture
def name():
    return "z-image"


@pytest.fixture
def job(job, models, name):
    return job.replace(model=models[name], steps=2, learning_rate=1e-2)


def original_weights(folder):
    """Return a folder's transformer under the names of its original code."""
    base = describe(ModelJob(model=folder))
    names = WeightNames(base.spec, base.configs, "transformer")
    weights = weights_in(folder / "transformer")
    original = {}
    for key, weight in weights.items():
        place = names.original(key)
        if place.has_swapped_halves:
            weight = weight.roll(len(weight) // 2, 0)
        if place.rows:
            original.setdefault(place.name, weight.new_zeros(place.all_rows, *weight.shape[1:]))[place.rows] = weight
        else:
            original[place.name] = weight
    for part, prefix in base.spec.parts_in_file.items():
        original |= {prefix + key: weight for key, weight in weights_in(folder / part).items()}
    return original


def single_file(folder, form="bf16", prefix="", name="model"):
    return quantised_files.write(original_weights(folder), Path(f"{name}.safetensors").absolute(), form, prefix)[0]


def opened(model, **settings):
    job = ModelJob(model=model, **settings).anchored()
    return open_family(fetch(describe(job), job))


def encoded_text(family, storage="plain"):
    encoders = {part: family.load(part, torch.float32, HOST, storage) for part in family.base.spec.text_encoders}
    return family.encode_text(encoders, family.tokenize(["a photo of sks ball"]))


def prediction_and_gradient(family, text, storage="plain", mixed=False):
    torch.manual_seed(0)
    latents = torch.randn(1, 4, 4, 6, requires_grad=True)
    denoiser = family.load("transformer", torch.float32, HOST, storage, mixed)
    prediction = family.predict(denoiser, latents, torch.tensor([0.4]), Conditioning(text, None))
    return torch.stack([prediction.detach(), torch.autograd.grad(prediction.square().sum(), latents)[0]])


def error(found, expected):
    return float(((found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max())


@pytest.mark.parametrize(
    ("name", "form"),
    [("z-image", form) for form in FORMS] + [(name, "convrot") for name in tiny.TRANSFORMERS if name != "z-image"],
)
def test_a_file_gives_the_weights_that_it_stands_for_and_nearly_the_plain_prediction(models, name, form, tmp_path):
    folder = models[name]
    weights = original_weights(folder)
    file, meant = quantised_files.write(weights, tmp_path / "q.safetensors", form, "model.diffusion_model.")
    save_file({key: weight.contiguous() for key, weight in meant.items()}, "meant.safetensors")
    family = opened(file, config_from=folder)
    decoded = opened("./meant.safetensors", config_from=folder)
    for key, empty in family.build_empty("transformer").named_parameters():
        found, expected = (streaming.source_of(one.base, "transformer")(key, empty.shape) for one in (family, decoded))
        torch.testing.assert_close(plain(found, torch.float32, HOST).float(), expected, atol=2e-4, rtol=1e-3)

    text = encoded_text(family)
    expected = prediction_and_gradient(decoded, text)
    assert error(prediction_and_gradient(family, text, "stored"), expected) < 2e-3
    assert error(prediction_and_gradient(family, text, "stored", mixed=True), expected) < 0.01
    assert error(expected, prediction_and_gradient(opened(folder), text)) < ERRORS.get(form, 0.1)
    layers = family.load("transformer", torch.float32, HOST, "stored").modules()
    assert any(isinstance(layer, PackedLinear) for layer in layers) == (form != "bf16")


@every_family
def test_a_merged_file_and_folder_draw_what_the_lora_draws(job, name):
    run = train(job, learning_rate=0.05, targets="all")
    [expected] = run.sample("a ball", 1, on_event=Log())
    file = run.export(layout="single_file", on_event=Log())
    on_file = train(job, model=file, config_from=job.model, output="on-file", steps=1)
    assert pixel_gap(on_file.sample("a ball", 1, base=True, on_event=Log())[0], expected) <= 1

    folder = run.export(layout="folder", on_event=Log())
    size = {"width": 64, "height": 64}
    assert pixel_gap(tiny.stock_picture(tiny.stock(folder), "a ball", 0, run.job, **size), expected) <= 1
    if name in CONVERTERS.keys() - {"flux1"}:  # its converter takes only the real widths
        converted = CONVERTERS[name](load_file(file))
        torch.testing.assert_close(converted, weights_in(folder / "transformer"))


@every_family
def test_the_text_encoder_and_the_vae_are_read_under_their_original_names(models, name, tmp_path):
    folder = models[name]
    usual = opened(folder)
    spec = usual.spec
    vae = {spec.original_vae_name(key, usual.base.configs): one for key, one in weights_in(folder / "vae").items()}
    save_file(vae, "vae.safetensors")
    encoders = []
    for part in spec.text_encoders:
        if part not in spec.parts_in_file:
            weights = {
                key.replace("model.language_model.", "model."): one for key, one in weights_in(folder / part).items()
            }
            encoders.insert(0, quantised_files.write(weights, tmp_path / f"{part}.safetensors", "int8")[0])
    family = opened(single_file(folder), config_from=folder, text_encoder=encoders, vae="./vae.safetensors")
    assert family.base.parts_in_folder == []
    expected = encoded_text(usual)["states"]
    for storage in ("stored", "disk"):
        assert error(encoded_text(family, storage)["states"], expected) < 0.05
    found, expected = (one.load("vae", torch.float32, HOST).state_dict() for one in (family, usual))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "part", "architecture"),
    [
        ("z-image", "text_encoder", "qwen3"),
        ("krea2", "text_encoder", "qwen3vl"),
        ("flux1", "text_encoder_2", "t5encoder"),
    ],
)
def test_a_text_encoder_is_read_under_the_names_of_llama_cpp(models, name, part, architecture, tmp_path):
    file = quantised_files.llama_cpp_file(weights_in(models[name] / part), tmp_path / "text.gguf", architecture)
    found = encoded_text(opened(models[name], text_encoder=file), "stored")
    assert error(found["states"], encoded_text(opened(models[name]))["states"]) < 0.03


def test_flux3_is_read_with_q_k_and_v_fused(models):
    folder = models["flux3-klein"]
    weights = original_weights(folder)
    for key in [key for key in weights if ".q_proj." in key]:
        members = [weights.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[key.replace("q_proj", "qkv")] = torch.cat(members)
    weights = {key.replace("_norm.scale", "_norm.weight"): weight for key, weight in weights.items()}
    save_file(weights, "fused.safetensors")
    text = encoded_text(opened(folder))
    found = prediction_and_gradient(opened("./fused.safetensors", config_from=folder), text)
    assert error(found, prediction_and_gradient(opened(folder), text)) < 1e-5


@pytest.mark.parametrize("form", ["convrot", "Q4_0"])
def test_a_job_keeps_the_files_form_and_resumes_exactly(job, form):
    job = job.replace(model=single_file(Path(job.model), form), config_from=job.model, steps=4, preview_every=4)
    whole = train(job)
    assert whole.record.job["quantize"] == "stored"
    train(job, Log(at_step=2), output="broken")
    assert identical(whole, train(job, output="broken"))
    assert distance(whole, train(job, output="decoded", quantize="none")) < 0.02
    assert pixel_gap(whole.sample(job.prompt, 1, on_event=Log())[0], whole.previews[0]) <= 1
    assert train(job, output="smaller", quantize="nf4").finished


@pytest.mark.parametrize("name", ["flux1"])
def test_a_repo_in_nf4_trains_as_its_original_does_when_quantised(job, tmp_path):
    folder = quantised_files.nf4_folder(Path(job.model), tmp_path / "nf4", ["transformer", "text_encoder_2"])
    run = train(job, model=folder)
    assert run.record.job["quantize"] == "nf4"
    assert distance(run, train(job, model=folder, output="decoded", quantize="none")) < 0.02
    assert run.sample("a ball", 1, on_event=Log())


def test_a_dora_on_nf4_has_the_lengths_of_the_true_weights(job):
    run = train(job, dora=True, quantize="nf4", learning_rate=1e-9, steps=1)
    weights = weights_in(Path(job.model, "transformer"))
    lengths = {key: one for key, one in load_file(run.weights).items() if key.endswith("dora_scale")}
    assert lengths
    for key, found in lengths.items():
        weight = weights[key.removeprefix("transformer.").replace("dora_scale", "weight")]
        torch.testing.assert_close(found.flatten(), weight.norm(dim=1))


def test_a_wrong_file_is_refused_by_name_before_anything_is_written(job, models):
    folder = Path(job.model)
    weights = original_weights(folder)
    on = functools.partial(train, job, config_from=folder)

    for form in ("int8", "Q8_0"):
        file = single_file(folder, form)
        file.write_bytes(file.read_bytes()[:-100])
        with refused("file_is_cut_off", file.name):
            on(model=file)
    save_file({key: one for key, one in weights.items() if "layers.1.attention.out" not in key}, "short.safetensors")
    with refused("other_transformer", "short.safetensors", "layers.1.attention.to_out"):
        on(model="./short.safetensors")
    save_file(weights | {"layers.2.attention.out.weight": torch.zeros(48, 48)}, "deep.safetensors")
    with refused("other_transformer", "layers.2"):
        on(model="./deep.safetensors")
    packed = {"layers.0.attention.out.weight": torch.zeros(48, 24, dtype=torch.uint8)}
    save_file(weights | packed, "packed.safetensors")
    with refused("unknown_quantisation", "packed.safetensors"):
        on(model="./packed.safetensors")
    save_file({"blocks.0.self_attn.q.weight": torch.zeros(4, 4)}, "video.safetensors")
    with refused("unknown_model_file", "video.safetensors"):
        train(job, model="./video.safetensors")
    with refused("unknown_model_file", "krea.safetensors"):
        on(model=single_file(models["krea2"], name="krea"))

    with refused("text_encoder_does_not_fit", "Qwen3-VL"):
        train(job, text_encoder=models["krea2"] / "text_encoder")
    with refused("text_encoder_does_not_fit", "krea.safetensors"):
        train(job, text_encoder="./krea.safetensors")
    with refused("text_encoder_not_found"):
        train(job, text_encoder="./missing.safetensors")
    with refused("vae_does_not_fit"):
        train(job, vae=models["sd15"])
    with refused("text_encoder_is_fixed"):
        train(job, model="practice", text_encoder=folder)
    assert not Path(job.output).exists()


@pytest.mark.parametrize("name", [*tiny.TRANSFORMERS, "flux2-klein-9b"])
def test_the_family_of_a_full_size_file_is_known_from_its_header(name, tmp_path):
    spec = describe(ModelJob(model=name)).spec
    shapes = {f"{prefix}embed.weight": [8, 8] for prefix in spec.parts_in_file.values()}
    for layer, stack in spec.stacks(spec.configs["transformer"]).items():
        shapes[f"{layer}.weight"] = [sum(shape[0] for shape in stack.values()), next(iter(stack.values()))[1]]
    table = {}
    end = 0
    for key, shape in shapes.items():
        table[key] = {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [end, end + shape[0] * shape[1]]}
        end += shape[0] * shape[1]
    header = json.dumps(table).encode()
    file = tmp_path / "mine.safetensors"
    with file.open("wb") as stream:  # a sparse file
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(8 + len(header) + end)
    plan = nbtrain.plan(nbtrain.Job(model=file, images="photos", prompt="sks dog", output="run"), gpu="T4")
    assert (plan.estimate.base.family, plan.fits) == (name, True)
    assert plan.files["transformer"] == f"{file} (fp8)"
    assert plan.files["vae"] == spec.repo
    with refused("config_of_other_family"):
        describe(ModelJob(model=file, config_from="sd15"))
    file.unlink()


class TestPresets:
    """A preset's files, on a Hub whose repos hold a tiny Z-Image."""

    @pytest.fixture
    def job(self, job, models, hub, tmp_path, monkeypatch):
        folder = models["z-image"]
        comfy = tmp_path / "comfy"
        small = describe(ModelJob(model="z-image")).small_files
        quantised_files.write(original_weights(folder), comfy / small["transformer"].source.file, "convrot")
        quantised_files.write(weights_in(folder / "text_encoder"), comfy / small["text_encoder"].source.file, "fp8")
        for repo in ("Comfy-Org/z_image", "Comfy-Org/z_image_turbo"):
            hub.publish(repo, comfy)
        hub.publish("Tongyi-MAI/Z-Image", folder)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        # The preset's configs are those of the real model, so it is told that this one is small.
        spec = describe(ModelJob(model="z-image")).spec
        for part, config in describe(ModelJob(model=folder)).configs.items():
            if part in spec.configs:
                monkeypatch.setitem(spec.configs, part, config)
        return job.replace(model="z-image")

    @staticmethod
    def weights_downloaded(hub):
        return sorted({Path(name).name for name in hub.downloads if name.endswith(".safetensors")})

    def test_only_the_small_files_are_downloaded(self, job, hub):
        run = train(job, log := Log())
        assert "encoding text" not in log.stages  # that was done while the transformer was on its way
        assert self.weights_downloaded(hub) == [
            "diffusion_pytorch_model.safetensors",  # the VAE
            "qwen_3_4b_fp8_mixed.safetensors",
            "z_image_int8_convrot.safetensors",
        ]
        assert not any("transformer/diffusion" in name for name in hub.downloads)
        assert (run.record.job["quantize"], set(run.record.base.files)) == ("stored", {"transformer", "text_encoder"})
        assert (run.export(layout="folder", on_event=Log()) / "text_encoder/model.safetensors").is_file()

    def test_a_run_stays_on_the_files_that_it_began_with(self, job, hub, tmp_path):
        whole = train(job, output="whole", steps=4)
        on_full = train(job, output="full", quantize="none")
        train(job)
        (tmp_path / "empty").mkdir()
        hub.publish("Comfy-Org/z_image", tmp_path / "empty")
        shutil.rmtree(tmp_path / "hub")
        run = train(job, steps=4)
        assert identical(whole, run)
        assert nbtrain.Run(run.path).sample("a ball", 1, on_event=Log())
        continued = train(job, output="full", steps=4)
        assert (continued.record.base.identity, continued.record.base.files) == (on_full.record.base.identity, {})

    def test_a_file_that_has_moved_gives_way_to_the_makers(self, job, hub):
        del hub.repos["Comfy-Org/z_image"]
        run = train(job, log := Log())
        assert "Tongyi-MAI/Z-Image" in log.text_of("small_file_moved")
        assert "transformer" not in run.record.base.files

    @pytest.mark.parametrize("repo", ["Tongyi-MAI/Z-Image", "Comfy-Org/z_image"])
    def test_a_gated_repo_is_named_before_any_weights_are_downloaded(self, job, hub, repo, tmp_path, monkeypatch):
        hub.repos[repo].gated = True
        monkeypatch.delenv("HF_TOKEN")
        with refused("gated_repo", f"https://huggingface.co/{repo}"):
            train(job)
        assert not list(tmp_path.glob("hub/*/snapshots/**/*.safetensors"))

    def test_a_single_file_takes_its_other_parts_from_the_preset(self, job, hub, models):
        run = train(job, model=single_file(models["z-image"], "Q8_0"))
        assert self.weights_downloaded(hub) == [
            "diffusion_pytorch_model.safetensors",
            "qwen_3_4b_fp8_mixed.safetensors",
        ]
        assert nbtrain.Run(run.path).sample("a ball", 1, on_event=Log())


@pytest.mark.parametrize(
    ("preset", "most_gib", "quantize"),
    [
        ("qwen-image-2.1", 18, "stored"),
        ("flux3-klein", 12, "stored"),
        ("z-image", 13, "stored"),
        ("z-image-turbo", 13, "stored"),
        ("krea2", 19, "nf4"),
        ("krea2-turbo", 19, "nf4"),
        ("flux1", 17, "nf4"),
        ("flux2-klein", 10, "stored"),
        ("flux2-klein-9b", 18, "stored"),
    ],
)
def test_each_preset_fits_a_t4_with_a_small_download(preset, most_gib, quantize):
    job = nbtrain.Job(model=preset, images="photos", prompt="sks dog", class_prompt="a dog", output="run")
    plan = nbtrain.plan(job, gpu="T4")
    assert (plan.fits, plan.settings["quantize"]) == (True, quantize)
    assert plan.download_gib <= most_gib
    assert plan.ram_gib < 11
    assert nbtrain.plan(job.replace(quantize="none"), gpu="T4").download_gib > plan.download_gib

"""`nbtrain.Lora`, held against stock diffusers and against weights that were merged by hand."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import loras, tiny
from support.helpers import Log, command, pixel_gap, python, refused, train

import nbtrain
from nbtrain import Lora, UserError
from nbtrain.core import pictures

pytestmark = pytest.mark.usefixtures("inline")
PROMPT = "a ball"
LOCON = {loras.CONVOLUTIONS: (2, 1.0), loras.ATTENTION: (4, 3.0), r"proj_in$|mlp\.fc\d$": (4, 3.0)}
PLAIN = {r"attn\d\.to_": (4, 2.0)}


class Settings:
    sample_steps, guidance = 2, 3.0


def ours(lora, **options):
    return lora.sample(PROMPT, 1, steps=2, guidance=3.0, on_event=Log(), **options)[0]


def theirs(pipe):
    size = {} if hasattr(pipe, "unet") else {"height": 64, "width": 64}
    return tiny.stock_picture(pipe, PROMPT, 0, Settings, **size)


@pytest.fixture
def made(models, tmp_path):
    def make(ranks=LOCON, family="sd15", seed=0, **options):
        adapters = loras.random_adapters(tiny.stock(models[family]), ranks, seed)
        return adapters, Lora(loras.save_kohya(adapters, tmp_path / f"{seed}.safetensors", **options), models[family])

    return make


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_every_layout_is_read_and_written_with_the_same_effect(models, tmp_path, family):
    model = models[family]
    adapters = loras.random_adapters(tiny.stock(model), LOCON)
    truth = theirs(loras.merge_into(tiny.stock(model), adapters))
    files = {
        "kohya": loras.save_kohya(adapters, tmp_path / "k.safetensors"),
        "diffusers": loras.save_diffusers(adapters, tmp_path / "d.safetensors"),
        "peft": loras.save_peft(adapters, tmp_path / "p"),
    }
    for layout, file in files.items():
        lora = Lora(file, model)
        assert (lora.layout, lora.rank, lora.family) == (layout, 4, family)
        assert pixel_gap(ours(lora), truth) <= 1
    assert pixel_gap(ours(lora, base=True), theirs(tiny.stock(model))) <= 1 < pixel_gap(ours(lora, base=True), truth)

    assert pixel_gap(theirs(tiny.stock(model, Lora(files["kohya"], model).convert("diffusers").path)), truth) <= 1
    assert pixel_gap(ours(lora.convert("kohya")), truth) <= 1
    pipe, folder = tiny.stock(model), Lora(files["kohya"], model).convert("peft").path
    for part in folder.iterdir():
        peft.PeftModel.from_pretrained(getattr(pipe, part.name), part)
    assert pixel_gap(theirs(pipe), truth) <= 1


def test_what_diffusers_and_peft_write_themselves(models, tmp_path):
    pipe = tiny.stock(models["sd15"])
    config = peft.LoraConfig(
        r=4, lora_alpha=3, use_rslora=True, target_modules=["to_q", "conv1"], init_lora_weights=False,
        rank_pattern={"conv1": 2}, alpha_pattern={r"up_blocks.*\.conv1": 1},
    )  # fmt: skip
    wrapped = peft.get_peft_model(pipe.unet, config)
    wrapped.save_pretrained(tmp_path / "peft")
    weights = {
        key.removeprefix("base_model.model."): one for key, one in peft.get_peft_model_state_dict(wrapped).items()
    }
    pipe.save_lora_weights(tmp_path / "diffusers", weights, unet_lora_adapter_metadata=config.to_dict())
    for path in ("peft", "peft/adapter_model.safetensors", "diffusers"):
        assert pixel_gap(ours(Lora(path, models["sd15"])), theirs(pipe)) <= 1
    (tmp_path / "peft/adapter_config.json").unlink()
    assert "alpha is taken to be its rank" in Lora("peft", models["sd15"]).describe()


def test_older_and_rarer_forms(models, made, tmp_path):
    adapters, lora = made(PLAIN)
    truth = ours(lora)
    assert pixel_gap(theirs(tiny.stock(models["sd15"], lora.path)), truth) <= 1
    assert pixel_gap(ours(Lora(loras.save_first_diffusers(adapters, "old.safetensors"), models["sd15"])), truth) <= 1
    for dtype in (torch.float16, torch.bfloat16):
        assert (
            pixel_gap(ours(Lora(loras.save_kohya(adapters, "h.safetensors", dtype=dtype), models["sd15"])), truth) <= 3
        )

    key, (first, core, up) = "lora_unet_down_blocks_0_resnets_0_conv1", torch.randn(3, 16, 16, 3, 3) / 3
    split = {"down": first[:2, :, :1, :1], "mid": core[:2, :2], "up": up[:, :2, :1, :1]}
    save_file({f"{key}.lora_{name}.weight": one.contiguous() for name, one in split.items()}, "tucker.safetensors")
    whole = torch.nn.functional.conv2d(split["mid"], split["down"].transpose(0, 1))
    pipe = loras.merge_into(tiny.stock(models["sd15"]), {"unet.down_blocks.0.resnets.0.conv1": (whole, split["up"], 2)})
    assert pixel_gap(ours(Lora("tucker.safetensors", models["sd15"])), theirs(pipe)) <= 1


@pytest.mark.parametrize("family", ["flux1", "flux2-klein"])
def test_flux_in_the_original_codes_names(models, tmp_path, family):
    """diffusers' own converters know only full-size single blocks, so those are checked by the way back."""
    model = models[family]
    everything = {r"^transformer.*to_k$": (2, 1.0), r"^transformer": (4, 2.0), r"^text_encoder\.encoder": (2, 2.0)}
    adapters = loras.random_adapters(tiny.stock(model), everything, size=0.1)
    lora = Lora(loras.save_diffusers(adapters, tmp_path / "all.safetensors"), model)
    truth = theirs(loras.merge_into(tiny.stock(model), adapters))
    joined = lora.convert("kohya")
    assert "lora_unet_single_blocks_1_linear1.lora_up.weight" in load_file(joined.path)
    assert max(pixel_gap(ours(one), truth) for one in (lora, joined)) <= 1 < pixel_gap(ours(lora, base=True), truth)

    double = {name: one for name, one in adapters.items() if ".transformer_blocks." in name}
    lora = Lora(loras.save_diffusers(double, tmp_path / "double.safetensors"), model)
    truth = theirs(loras.merge_into(tiny.stock(model), double))
    for layout in ("kohya", "diffusers"):
        assert pixel_gap(theirs(tiny.stock(model, lora.convert(layout).path)), truth) <= 1


def test_stacking_and_merging_equal_diffusers(models, made):
    (_, first), (_, second) = made(), made(PLAIN, seed=1)
    pipe = tiny.stock(models["sd15"])
    for name, lora in (("a", first.convert("diffusers")), ("b", second)):
        pipe.load_lora_weights(lora.path, adapter_name=name)
    pipe.set_adapters(["a", "b"], [0.7, -0.5])
    assert pixel_gap(ours(first, strength=0.7, loras={second.path: -0.5}), theirs(pipe)) <= 1
    merged = first.merge([(second, -0.5)], strength=0.7)
    assert pixel_gap(ours(merged), theirs(pipe)) <= 1 < pixel_gap(ours(first), theirs(pipe))
    assert "0.safetensors at 0.7, 1.safetensors at -0.5" in merged.describe()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_stacks_them_and_keeps_those_pictures_out_of_its_gallery(job, models, made, hub, method):
    (adapters, lora), run = made(), train(job, model=models["sd15"], method=method)
    pipe = tiny.stock(run.job.model, run.weights) if method == "lora" else tiny.stock(run.weights)
    alone = run.sample("sks", 1, on_event=Log())
    stacked = run.sample(PROMPT, 1, guidance=3.0, loras=(lora, 0.5), on_event=Log())
    if method == "lora":
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    assert pixel_gap(stacked[0], theirs(loras.merge_into(pipe, adapters, 0.5))) <= 1
    assert (
        run.sample("sks", 1, loras=lora, on_event=Log()).paths
        != alone.paths
        == run.sample("sks", 1, on_event=Log()).paths
    )
    assert list(run.push("me/ball", dry_run=True).gallery) == alone.paths


def test_resizing_gives_the_best_of_that_rank_and_says_what_it_keeps(models, made, capsys):
    adapters, lora = made()
    smaller, kept, whole = lora.resize(2, conv_rank=1), 0, 0
    best = {}
    for name, (down, up, alpha) in adapters.items():
        rank = 1 if down.shape[2:] == (3, 3) else 2
        left, sizes, right = torch.linalg.svd(up.flatten(1) @ down.flatten(1) * alpha / len(down))
        best[name] = right[:rank], left[:, :rank] * sizes[:rank], rank
        kept, whole = kept + sizes[:rank].square().sum(), whole + sizes.square().sum()
    assert smaller.kept == pytest.approx(float(kept / whole), abs=1e-4) and 0.5 < smaller.kept < 0.95
    assert f"It keeps {smaller.kept:.1%}" in capsys.readouterr().err
    assert {len(one) for key, one in load_file(smaller.path).items() if ".lora_down" in key} == {1, 2}
    assert pixel_gap(ours(smaller), theirs(loras.merge_into(tiny.stock(models["sd15"]), best))) <= 1
    again = lora.merge(lora).resize(4, conv_rank=2)
    assert again.kept == pytest.approx(1) and pixel_gap(ours(again), ours(lora, strength=2)) <= 1


def test_no_file_is_replaced_and_the_same_call_gives_the_same_file(made, tmp_path):
    _, lora = made(dtype=torch.float16)
    original, first = lora.path.read_bytes(), lora.resize(2)
    assert lora.resize(2).path == first.path == tmp_path / "0-rank2.safetensors"
    assert first.path.stat().st_size < len(original)
    assert lora.resize(1, lora.path).path.name == "0-2.safetensors" and lora.path.read_bytes() == original
    assert not any("_te_" in key for key in load_file(lora.convert(text_encoder=False, output="new/bare").path))


def test_a_full_size_file_names_its_preset_and_needs_no_torch(tmp_path):
    key = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k"
    about = {"ss_tag_frequency": json.dumps({"a": {"<b>zwx": 3, " hat": 1}}), "ss_sd_model_name": "pony.safetensors"}
    save_file(
        {f"{key}.lora_down.weight": torch.ones(8, 2048), f"{key}.lora_up.weight": torch.ones(640, 8)},
        "x.safetensors",
        about,
    )
    said = python("import nbtrain, sys; print(nbtrain.Lora('x.safetensors').resize(1), 'torch' in sys.modules)")
    assert all(part in said for part in ("for sdxl", "rank 1", "100.0%", "False"))
    assert all(part in repr(Lora("x.safetensors")) for part in ("pony.safetensors", "<b>zwx, hat"))
    assert "zwx" not in said
    assert "<b>" not in Lora("x.safetensors")._repr_html_()
    with refused("lora_of_other_family", 'model = "sdxl"'):
        Lora("x.safetensors", "sd15")


KEY = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"
PAIR = {f"{KEY}.lora_down.weight": (4, 96), f"{KEY}.lora_up.weight": (96, 4)}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({f"{KEY}.hada_w1_a": (96, 4)}, ["damaged_lora"]),
        ({f"{KEY}.lokr_w1": (8, 8)}, ["damaged_lora"]),
        ({f"{KEY}.oft_blocks": (4, 24, 24)}, ["unsupported_adapter", "OFT"]),
        ({"model.diffusion_model.out.2.weight": (4, 4)}, ["not_a_lora"]),
        ({}, ["not_a_lora"]),
        (PAIR | {f"{KEY}.diff_b": (96,)}, ["more_than_a_lora"]),
        (PAIR | {f"{KEY}.lora_up.weight": (96, 3)}, ["damaged_lora"]),
        (PAIR | {f"{KEY}.alpha": (2,)}, ["damaged_lora"]),
        (PAIR | {f"{KEY}.dora_scale": (1, 96)}, ["dora_scales_columns"]),
        (PAIR | {f"{KEY}.lora_up.weight": (95, 4)}, ["lora_does_not_fit", "[96, 96]", "[95, 96]"]),
        ({key.replace("mid_block", "side"): shape for key, shape in PAIR.items()}, ["lora_does_not_fit", "unet_side_"]),
    ],
)
def test_what_is_no_lora_for_the_model_is_refused_with_the_cause(shapes, expected):
    save_file({key: torch.ones(shape) for key, shape in shapes.items()}, "x.safetensors")
    with refused(*expected):
        Lora("x.safetensors", "practice")


def test_mistakes_in_use():
    save_file({key: torch.ones(shape) for key, shape in PAIR.items()}, "x.safetensors")
    save_file(
        {key: torch.ones(shape) for key, shape in (PAIR | {f"{KEY}.dora_scale": (96, 1)}).items()}, "d.safetensors"
    )
    save_file({key: torch.full(shape, np.nan) for key, shape in PAIR.items()}, "nan.safetensors")
    lora = Lora("x.safetensors")
    assert lora.model == "practice"
    for code, mistake in {
        "dora_cannot_combine": lambda: lora.merge("d.safetensors"),
        "lora_not_finite": lambda: lora.merge("nan.safetensors"),
        "lora_not_found": lambda: lora.sample("a", loras="gone.safetensors"),
        "invalid_loras": lambda: lora.sample("a", loras=[0.5]),
        "unknown_layout": lambda: lora.convert("onnx"),
        "lora_is_a_folder": lambda: nbtrain.Lora("."),
    }.items():
        with refused(code):
            mistake()
    with pytest.raises(UserError, match="rank: "):
        lora.resize(0)


def test_the_commands(made, models, capsys):
    (_, first), (_, second), model = made(), made(PLAIN, seed=1), ("--model", models["sd15"])
    assert command(capsys, "lora", first.path, *model)[1]["conv_rank"] == 2
    assert 0 < command(capsys, "lora", first.path, *model, "--resize", 1)[1]["kept"] < 1
    merged = command(capsys, "lora", first.path, *model, "--merge", f"{second.path}:0.5")[1]["weights"]
    drawing = (*model, "--prompt", PROMPT, "--count", 1, "--steps", 2)
    [stacked] = command(capsys, "sample", first.path, *drawing, "--lora", f"{second.path}:0.5")[1]["images"]
    [whole] = command(capsys, "sample", merged, *drawing)[1]["images"]
    assert stacked != whole and pixel_gap(*map(pictures.load, (stacked, whole))) <= 1

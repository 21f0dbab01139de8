"""kohya's commands, configs, GUI files and metadata."""

import json
from pathlib import Path

import pytest
from support import loras, tiny
from support.helpers import Log, noise_png, refused, train, write_files

import nbtrain
from nbtrain import Job
from nbtrain.recipes.importing import import_recipe

CONFIG = r"""
[model_arguments]
pretrained_model_name_or_path = "practice"
[additional_network_arguments]
network_module = "networks.lora"
network_dim = 8
network_args = ["conv_dim=4"]
unet_lr = 5e-4
text_encoder_lr = 1e-4
[training_arguments]
dataset_config = "D:\new\data.toml"
max_train_epochs = 2
train_batch_size = 9
lr_scheduler = "cosine"
lr_warmup_steps = 0.25
output_dir = "out"
output_name = "dog"
"""
DATA_SET = """
[general]
shuffle_caption = true
keep_tokens = 1
[[datasets]]
resolution = 64
batch_size = 4
  [[datasets.subsets]]
  image_dir = "img/2_sks dog"
  class_tokens = "sks dog"
  num_repeats = 4
  [[datasets.subsets]]
  image_dir = "reg/1_dog"
  class_tokens = "dog"
  is_reg = true
"""
GUI = {
    "LoRA_type": "Standard", "pretrained_model_name_or_path": "sd15", "train_data_dir": "img", "reg_data_dir": "",
    "epoch": 6, "max_train_epochs": "", "max_train_steps": 0, "max_resolution": "512,512", "network_dim": 32,
    "network_alpha": 16, "conv_dim": 1, "conv_alpha": 1, "optimizer": "AdamW8bit", "learning_rate": "0.0001",
    "unet_lr": 0.0002, "text_encoder_lr": 0.0, "train_batch_size": 2, "lr_scheduler": "cosine", "lr_warmup": 10,
    "seed": "", "keep_tokens": "0", "clip_skip": "2", "huggingface_token": "", "min_snr_gamma": 0, "factor": -1,
    "sample_prompts": "sks dog --n blurry --w 512\n# off\nsks dog, snow", "additional_parameters": "--flip_aug",
}  # fmt: skip


@pytest.fixture
def folders():
    pictures = [f"img/2_sks dog/{index}.png" for index in range(2)] + [f"reg/1_dog/{index}.png" for index in range(3)]
    write_files(".", {name: noise_png(seed) for seed, name in enumerate(pictures)})


def values(job, expected):
    return {name: getattr(job, name) for name in expected}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train_network.py", {"method": "lora", "rank": 4, "alpha": 1, "targets": "kohya", "train_text_encoder": True}),
        (
            "train_network.py",
            {"learning_rate": 2e-6, "steps": 1600, "batch_size": 1, "buckets": False, "caption_tokens": 75},
        ),
        ("train_network.py --max_train_steps=9 --max_train_epochs=3", {"epochs": 3}),
        (
            "train_network.py --learning_rate=1e-4 --unet_lr=5e-4",
            {"learning_rate": 5e-4, "text_encoder_learning_rate": 1e-4},
        ),
        ("train_network.py --network_train_unet_only", {"train_text_encoder": False}),
        ("train_network.py --text_encoder_lr=0", {"train_text_encoder": False}),
        ('train_network.py --network_args "conv_dim=8" "conv_alpha=2"', {"conv_rank": 8, "conv_alpha": 2}),
        (
            "train_network.py --network_module=lycoris.kohya --network_dim=8 --network_args algo=locon dora_wd=True",
            {"conv_rank": 8, "dora": True},
        ),
        (
            "train_network.py --optimizer_type=Prodigy --learning_rate=1 --optimizer_args d_coef=2 weight_decay=0.1",
            {"optimizer": "prodigy", "weight_decay": 0.1},
        ),
        (
            "train_network.py --optimizer_type=Adafactor --learning_rate=1",
            {"optimizer": "adafactor", "learning_rate": 1e-4},
        ),
        (
            "train_network.py --v_parameterization --zero_terminal_snr",
            {"prediction_type": "v_prediction", "zero_terminal_snr": True},
        ),
        (
            "train_network.py --network_module lycoris.kohya --network_args algo=lokr factor=8 full_matrix=True",
            {"adapter": "lokr", "lokr_factor": 8, "rank": 1024, "alpha": 1024},
        ),
        (
            "anima_train_network.py --network_module networks.loha",
            {"model": "anima", "adapter": "loha", "targets": "all", "timestep_shift": 1},
        ),
        ("flux_train_network.py --timestep_sampling shift --discrete_flow_shift 3.2", {"timestep_shift": 3.2}),
        (
            "sdxl_train_textual_inversion.py --token_string zwx --num_vectors_per_token 4",
            {"model": "sdxl", "method": "embedding", "trigger": "zwx", "embedding_vectors": 4},
        ),
        (
            "train_network.py --optimizer_type=Adafactor --learning_rate=4e-4 --optimizer_args relative_step=False",
            {"optimizer": "adafactor", "learning_rate": 4e-4},
        ),
        (
            "train_network.py --v2 --resolution=512,768 --clip_skip=2",
            {"model": "sd21", "prediction_type": "epsilon", "resolution": 640, "clip_skip": 2},
        ),
        (
            "sdxl_train_network.py --clip_skip=2 --max_token_length=225 --enable_bucket",
            {"clip_skip": None, "caption_tokens": 225, "buckets": True},
        ),
        (
            "flux_train_network.py --pretrained_model_name_or_path=flux1-dev.sft",
            {"model": "flux1", "train_text_encoder": False},
        ),
        ("train_db.py --learning_rate=1e-6", {"method": "full", "train_text_encoder": True, "learning_rate": 1e-6}),
        ("sdxl_train.py", {"method": "full", "train_text_encoder": False}),
        (
            "train_network.py --reg_data_dir=reg",
            {"batch_size": 1, "steps": 800, "class_prompt": "dog", "num_class_images": 3},
        ),
        (
            "train_network.py --reg_data_dir=reg --train_batch_size=4",
            {"batch_size": 2, "steps": 1600, "generate_class_images": False},
        ),
        (
            "train_network.py --reg_data_dir=later",
            {"class_prompt": "dog", "class_images": None, "generate_class_images": True},
        ),
    ],
)
def test_it_means_what_kohya_meant(folders, line, expected):
    assert values(import_recipe(f"accelerate launch {line} --train_data_dir=img").job, expected) == expected


def test_a_config_with_its_data_set_trains(folders, inline, tmp_path):
    write_files(".", {"config.toml": CONFIG, "data.toml": DATA_SET})
    job = Job.from_recipe("config.toml")
    expected = {
        "repeats": 4, "batch_size": 2, "epochs": 2, "warmup_steps": 2, "class_prompt": "dog", "keep_tags": 1,
        "conv_rank": 4, "conv_alpha": 1, "output": str(tmp_path / "out/dog"), "text_encoder_learning_rate": 1e-4,
    }  # fmt: skip
    assert values(job, expected) == expected
    assert job == Job.from_recipe(CONFIG + DATA_SET) == Job.from_recipe(CONFIG, "data.toml")
    assert Job.from_recipe("train_network.py --config_file=config --network_dim 2") == job.replace(rank=2)
    for text in ("train_network.py --config_file=gone.toml\n{}", "{}\npython train_network.py --config_file=gone.toml"):
        assert Job.from_recipe(text.format(CONFIG + DATA_SET)) == job
    assert Job.from_recipe(f"train_network.py --dataset_config=gone.toml\n{DATA_SET}").repeats == 4
    # kohya: 2 photos x 4 repeats, doubled by class images, in batches of 4, for 2 epochs.
    assert nbtrain.train(job.replace(preview_every=0), Log()).step == 8


def test_files_that_are_not_here_are_named():
    assert any("D:\\new\\data.toml" in line for line in import_recipe(CONFIG).to_check)
    with refused("config_file_not_found", "my.toml"):
        Job.from_recipe("train_network.py --config_file my.toml --seed=1")
    imported = import_recipe(r'train_network.py --train_data_dir="C:\my pics\img" --output_dir="C:\out\" --seed 3')
    assert (Path(imported.job.images).name, imported.job.seed) == ("img", 3)
    assert any(r"C:\my pics\img" in line for line in imported.to_check)


def test_the_guis_file(folders):
    imported = import_recipe(json.dumps(GUI, indent=2))
    expected = {
        "rank": 32, "alpha": 16, "conv_rank": None, "learning_rate": 2e-4, "train_text_encoder": False, "epochs": 6,
        "warmup_steps": 1, "clip_skip": 2, "min_snr_gamma": None, "flip": True,
        "preview_prompts": ("sks dog --n blurry --w 512", "sks dog, snow"),
    }  # fmt: skip
    assert values(imported.job, expected) == expected and not imported.to_json()["dropped"]
    locon = Job.from_recipe(json.dumps(GUI | {"LoRA_type": "Kohya LoCon", "conv_dim": 8, "max_train_steps": "50"}))
    assert (locon.conv_rank, locon.steps, locon.warmup_steps) == (8, 50, 5)


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        (
            {"LoRA_type": "LyCORIS/LoKr", "network_dim": 100000, "conv_dim": 100000, "factor": 6},
            {"adapter": "lokr", "lokr_factor": 6, "rank": 1024, "alpha": 1024, "conv_rank": 1024},
        ),
        ({"LoRA_type": "Kohya LoKr", "factor": 4}, {"adapter": "lokr", "lokr_factor": 4, "rank": 32, "alpha": 16}),
        ({"LoRA_type": "LyCORIS/LoHa"}, {"adapter": "loha", "rank": 32, "conv_rank": 1}),
        ({"num_processes": 2}, {"batch_size": 2}),
        ({"num_processes": 2, "multi_gpu": True}, {"batch_size": 4}),
        (
            {"LoRA_type": "Anima", "anima_checkbox": True, "pretrained_model_name_or_path": "", "sd3_t5xxl": "a.sft"},
            {"model": "anima", "clip_skip": None},
        ),
    ],
)
def test_the_guis_controls(folders, controls, expected):
    assert values(import_recipe(json.dumps(GUI | controls)).job, expected) == expected


def test_the_guis_embedding(folders):
    saved = {"token_string": "zwx", "init_word": "dog", "num_vectors_per_token": 3, "max_resolution": "512,512"}
    job = import_recipe(json.dumps(saved | {"template": "object template", "train_data_dir": "img"})).job
    assert (job.method, job.trigger, job.embedding_start, job.embedding_vectors) == ("embedding", "zwx", "dog", 3)
    assert (job.prompt, job.train_text_encoder) == ("a photo of a zwx", False)


def test_what_kohya_ignores_for_flux_is_not_applied():
    imported = import_recipe("flux_train_network.py --min_snr_gamma 5 --noise_offset 0.1 --zero_terminal_snr")
    assert (imported.job.min_snr_gamma, imported.job.noise_offset, imported.job.zero_terminal_snr) == (None, 0, False)
    assert {"min_snr_gamma", "noise_offset", "zero_terminal_snr"} <= imported.recipe.dropped.keys()


def test_a_transformers_files_are_used_where_they_are_here(tmp_path):
    files = ["unet/mine.safetensors", "ae.sft", "clip_l.safetensors", "t5.safetensors"]
    flags = "--pretrained_model_name_or_path={} --ae={} --clip_l={} --t5xxl={}".format(*files)
    assert import_recipe(f"flux_train_network.py {flags}").job.model == "flux1"
    write_files(".", dict.fromkeys(files, "weights"))
    job = import_recipe(f"flux_train_network.py {flags}").job
    assert [job.model, job.vae, *job.text_encoder] == [str(tmp_path / file) for file in files]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("looks.txt", "a dog --w 515 --s 9 --l 4.5 --ss euler_a\na cat --d 3 --s 9 --l 6 --h tall"),
        (
            "looks.toml",
            "[prompt]\nsample_steps = 9\n[[prompt.subset]]\nprompt = 'a dog'\nwidth = 515\nscale = 4.5\n"
            "sample_sampler = 'euler_a'\n[[prompt.subset]]\nprompt = 'a cat'\nseed = 3\nscale = 6\nheight = 'tall'",
        ),
        ("looks.json", '["a dog --w 515 --s 9 --l 4.5 --ss x", {"prompt": "a cat --d 3 --s 9 --l 6 --h tall"}]'),
    ],
)
def test_each_option_of_a_sample_prompt_is_taken_or_dropped(name, text):
    write_files(".", {name: text})
    imported = import_recipe(f"train_network.py --sample_prompts={name}")
    assert imported.job.preview_prompts == ("a dog --w 512 --l 4.5", "a cat --d 3 --l 6.0")
    assert (imported.job.sample_steps, len(imported.recipe.dropped)) == (9, 2)


def test_fluxs_guidance_in_a_sample_prompt_is_g():
    write_files(".", {"looks.txt": "a dog --g 2.5 --l 4 --n blurry"})
    imported = import_recipe("flux_train_network.py --sample_prompts=looks.txt")
    assert (imported.job.preview_prompts, imported.job.guidance) == (("a dog",), 2.5)
    assert {"--l in sample_prompts", "--n in sample_prompts"} <= imported.recipe.dropped.keys()


def test_a_batch_files_carets():
    job = import_recipe("train_network.py ^\r\n--optimizer_type prodigy ^--network_dim 8 --output_name cats^&dogs").job
    assert (job.optimizer, job.rank, Path(job.output).name) == ("prodigy", 8, "cats&dogs")


@pytest.mark.parametrize("text", ['{\n"network_dim": 8,}', '{\n// mine\n"network_dim": 8}', '\n// mine\n{"seed": 1}'])
def test_json_with_a_comment_or_a_last_comma_is_refused_with_its_line(text):
    with refused("invalid_json", "line 2 "):
        import_recipe(text)


def test_a_loras_metadata(tmp_path):
    noted = {
        "ss_learning_rate": "0.0001", "ss_unet_lr": "0.0003", "ss_text_encoder_lr": "None", "ss_max_train_steps": "900",
        "ss_num_epochs": "10", "ss_network_dim": "8", "ss_network_alpha": "2.0", "ss_seed": "7", "ss_flip_aug": "False",
        "ss_optimizer": "bitsandbytes.optim.adamw.AdamW8bit(weight_decay=0.1,betas=(0.9, 0.99))",
        "ss_noise_offset": "None",
        "ss_batch_size_per_device": "2", "ss_total_batch_size": "4", "ss_gradient_accumulation_steps": "2",
        "ss_resolution": "(64, 64)", "ss_num_reg_images": "50", "ss_sd_model_name": "mine.safetensors",
        "ss_dataset_dirs": '{"10_sks ball": {}}', "ss_reg_dataset_dirs": '{"1_ball": {}}', "ss_shuffle_caption": "True",
    }  # fmt: skip
    ranks = {loras.CONVOLUTIONS: (4, 1.0), r"^unet.*(to_q|proj_in)$": (8, 2.0)}
    adapters = loras.random_adapters(tiny.stock(nbtrain.practice_model()), ranks)
    imported = import_recipe(loras.save_kohya(adapters, tmp_path / "a.safetensors", noted))
    expected = {
        "model": "practice", "rank": 8, "alpha": 2, "conv_rank": 4, "train_text_encoder": False, "learning_rate": 3e-4,
        "steps": 900, "batch_size": 1, "gradient_accumulation": 2, "weight_decay": 0.1, "seed": 7, "flip": False,
        "prompt": "sks ball", "class_prompt": "ball", "shuffle_tags": True, "resolution": 64, "init_lora": None,
    }  # fmt: skip
    assert values(imported.job, expected) == expected and "trained on mine.safetensors" in imported.report()
    with refused("no_training_metadata", "init_lora"):
        Job.from_recipe(loras.save_kohya(adapters, tmp_path / "b.safetensors"))


def test_nbtrains_own_file_gives_its_recipe_back(job, inline):
    run = train(job, conv_rank=2, alpha=2, lr_schedule="cosine")
    names = (
        "model",
        "rank",
        "alpha",
        "conv_rank",
        "targets",
        "steps",
        "learning_rate",
        "lr_schedule",
        "train_text_encoder",
    )
    assert values(Job.from_recipe(run.weights), names) == values(run.job, names)


def test_a_config_takes_its_family_from_its_model(models):
    for model in ("stabilityai/stable-diffusion-xl-base-1.0", models["sdxl"]):
        job = Job.from_recipe(f"pretrained_model_name_or_path = '{model}'\nclip_skip = 3")
        assert (job.method, job.clip_skip, job.train_text_encoder) == ("full", None, False)

"""Commands for diffusers' scripts, as people paste them."""

import json
import tomllib
from pathlib import Path

import pytest
from support.helpers import Log, command, noise_png, refused, write_files

import nbtrain
from nbtrain import Job
from nbtrain.recipes.importing import import_recipe, without_secrets

TOKEN = "hf_" + "aB3x" * 9
PLAIN = (
    'train_dreambooth.py --pretrained_model_name_or_path=sd15 --instance_data_dir=dog --instance_prompt="a sks dog"'
    " --output_dir=out/dog --max_train_steps=400"
)
FORMS = {
    "shell": """#!/bin/bash
export MODEL="sd15" DATA=dog  # yours
STEPS=400; NAME='a sks'
CUDA_VISIBLE_DEVICES=0 accelerate launch --config_file a.yaml --mixed_precision fp16 ./train_dreambooth.py \\
  --pretrained_model_name_or_path=$MODEL \\\x20\x20
  # --rank=99 \\
  --instance_data_dir ${DATA} --instance_prompt="$NAME dog" \\ # the prompt
  --output_dir="${OUT:-out}/dog" \\
  --max_train_steps=$STEPS 2>&1 | tee log.txt""",
    "notebook": """```python
!wget https://example.com/train_dreambooth.py
%env MODEL=sd15
name = "sks"  #@param {type:"string"}
prompt = f"a {name} dog"
photos = 4
steps = photos * 100
os.environ["DATA"] = "dog"
out = os.path.join("out", "dog")
!python3 /content/train_dreambooth.py \\
  --pretrained_model_name_or_path=$MODEL --instance_data_dir=$DATA \\
  --instance_prompt='{prompt}' --output_dir={out} --max_train_steps={steps}
```""",
    "batch file": "@echo off\r\nset NAME=a sks dog\r\npython %~dp0train_dreambooth.py ^\r\n"
    "--output_dir=.\\out\\dog ^\r\n"
    '--pretrained_model_name_or_path=sd15 --instance_data_dir=dog --instance_prompt="%NAME%" --max_train_steps=400',
    "powershell": '$Env:DATA = "dog"\npython train_dreambooth.py `\n --pretrained_model_name_or_path=sd15 `\n'
    ' --instance_data_dir=$Env:DATA --instance_prompt="a sks dog" --output_dir=out/dog --max_train_steps=400',
    "a blog's typography": PLAIN.replace('"a sks dog"', "“a sks dog”").replace(" --", "\u00a0–"),
    "lost line ends": "$ python " + PLAIN.replace(" --", " \\ --"),
    "lost backslashes": PLAIN.replace(" --", "\n    --"),
    "a shortened flag": PLAIN.replace("max_train_steps", "max_train_step"),
    "a string in a cell": f'''cmd = f"""\npython {PLAIN}\n"""\n!{{cmd}}''',
    "after another script": f"python prepare_buckets_latents.py --max_resolution 512 && python {PLAIN}",
    "a notebook file": json.dumps({"cells": [{"cell_type": "code", "source": ["!python ", PLAIN]}]}),
}


def job_of(script, flags=""):
    return import_recipe(f"accelerate launch {script}.py --instance_data_dir=dog --output_dir=out {flags}").job


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_plain_commands_job(form, tmp_path):
    plain = Job.from_recipe(PLAIN)
    assert (plain.prompt, plain.images, plain.steps) == ("a sks dog", str(tmp_path / "dog"), 400)
    assert Job.from_recipe(FORMS[form]) == plain
    Path("recipe.txt").write_bytes(FORMS[form].encode("utf-16"))
    assert Job.from_recipe("recipe.txt") == plain


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        ("train_dreambooth", "", {"method": "full", "learning_rate": 5e-6, "batch_size": 4, "epochs": 1}),
        ("train_dreambooth_lora", "", {"method": "lora", "learning_rate": 5e-4, "rank": 4, "resolution": 512}),
        ("train_dreambooth_lora", "--rank 16", {"alpha": 16, "targets": "attention", "buckets": False}),
        (
            "train_dreambooth_lora_sdxl",
            "",
            {"model": "sdxl", "resolution": 1024, "learning_rate": 1e-4, "weight_decay": 1e-4},
        ),
        ("train_dreambooth_lora_sdxl", "--train_text_encoder", {"text_encoder_learning_rate": 5e-6}),
        (
            "train_dreambooth_lora_sdxl",
            "--optimizer=prodigy --learning_rate=1. --train_text_encoder",
            {"optimizer": "prodigy", "text_encoder_learning_rate": None},
        ),
        ("train_dreambooth_lora_flux", "--rank=16", {"alpha": 4, "targets": "all"}),
        ("train_dreambooth_lora_flux", "--lora_layers=attn.to_k,attn.to_q", {"targets": "attention"}),
        ("train_dreambooth_lora_flux2_klein", "", {"model": "flux2-klein", "targets": "attention", "rank": 4}),
        (
            "train_text_to_image",
            "--use_ema --random_flip",
            {"method": "full", "batch_size": 16, "epochs": 100, "ema": True, "flip": True},
        ),
        ("train_text_to_image_lora", "--dataset_name=a/b --snr_gamma=5", {"images": "a/b", "min_snr_gamma": 5}),
        ("train_dreambooth", "--max_train_steps=7 --num_train_epochs=3", {"steps": 7, "epochs": None}),
        ("train_dreambooth", "--scale_lr --gradient_accumulation_steps=2", {"learning_rate": 4e-5}),
        ("--num_processes 2 train_dreambooth", "--train_batch_size=3", {"batch_size": 3}),
        ("--multi_gpu --num_processes 2 train_dreambooth", "--train_batch_size=3", {"batch_size": 6}),
        ("train_dreambooth_lora_z_image", "--rank=8", {"model": "z-image", "alpha": 4, "targets": "attention"}),
        ("train_dreambooth_lora_krea2", "", {"model": "krea2", "rank": 32, "alpha": 32, "learning_rate": 3e-4}),
        ("train_dreambooth_lora_qwenimage21", "", {"model": "qwen-image-2.1", "rank": 16, "alpha": 16}),
        ("train_dreambooth_lora_flux3_klein", "", {"model": "flux3-klein", "rank": 4, "targets": "attention_ff"}),
        (
            "textual_inversion",
            "--placeholder_token='<mug>' --initializer_token=cup --num_vectors=3",
            {"method": "embedding", "trigger": "<mug>", "embedding_start": "cup", "embedding_vectors": 3},
        ),
        (
            "textual_inversion_sdxl",
            "--placeholder_token=zwx --learnable_property=style",
            {"model": "sdxl", "prompt": "a painting in the style of zwx", "steps": 5000, "resolution": 512},
        ),
        (
            "train_dreambooth_lora_sdxl_advanced",
            "--train_text_encoder_ti --instance_prompt='a TOK mug'",
            {"method": "lora", "trigger": "TOK", "embedding_vectors": 2, "train_text_encoder": False},
        ),
        ("--multi_gpu --gpu_ids 0,1 train_dreambooth", "", {"batch_size": 8}),
        ("--nproc_per_node=3 train_dreambooth", "", {"batch_size": 12}),
        ("train_dreambooth", "--instance_prompt='<s0>'", {"prompt": "<s0>"}),
        ("train_dreambooth", "--instance_prompt='a $5 bill'", {"prompt": "a $5 bill"}),
        ("train_dreambooth", r"--instance_prompt=a\ dog --seed=<your seed>", {"prompt": "a dog", "seed": 0}),
        ("train_dreambooth", "--lr_warmup_steps=100", {"lr_schedule": "constant", "warmup_steps": None}),
        ("train_dreambooth", "--lr_scheduler=cosine", {"warmup_steps": 500}),
        ("train_dreambooth", "--lr_scheduler=polynomial", {"lr_schedule": "linear"}),
        ("train_dreambooth", "--lr_scheduler=cosine_with_restarts", {"lr_schedule": "cosine"}),
        ("train_dreambooth", "--class_prompt=dog --num_class_images=9", {"class_prompt": None}),
        (
            "train_dreambooth",
            "--with_prior_preservation --class_prompt=dog --num_train_epochs=2",
            {"steps": 50, "batch_size": 4, "num_class_images": 100},
        ),
        (
            "train_dreambooth",
            "--pretrained_model_name_or_path=runwayml/stable-diffusion-v1-5 --revision=fp16",
            {"model": "stable-diffusion-v1-5/stable-diffusion-v1-5", "revision": None},
        ),
    ],
)
def test_it_means_what_the_script_meant(script, flags, expected):
    job = job_of(script, flags)
    assert {name: getattr(job, name) for name in expected} == expected


def test_a_tutorials_command_trains_and_its_report_accounts_for_every_flag(job, inline, capsys):
    flags = {
        "pretrained_model_name_or_path": "practice", "instance_data_dir": job.images, "class_data_dir": "class/ball",
        "output_dir": "out", "with_prior_preservation": "", "prior_loss_weight": 0.5, "instance_prompt": "'sks ball'",
        "class_prompt": "ball", "resolution": 64, "train_batch_size": 1, "gradient_accumulation_steps": 2,
        "gradient_checkpointing": "", "use_8bit_adam": "", "enable_xformers_memory_efficient_attention": "",
        "learning_rate": 2e-6, "lr_scheduler": "constant", "num_class_images": 1, "max_train_steps": 2,
        "mixed_precision": "fp16", "hub_token": TOKEN, "center_crop": "", "made_up": "x",
    }  # fmt: skip
    text = "!accelerate launch train_dreambooth.py " + " ".join(f"--{name} {value}" for name, value in flags.items())
    code, data, report = command(capsys, "import", text, "--output", "job.toml")
    assert code == 0 and Job.load("job.toml").given() == data["job"]
    assert [one["name"] for one in data["dropped"]] == ["hub_token", "class_data_dir", "center_crop", "made_up"]
    assert all(name in report for name in flags)
    assert TOKEN not in report + json.dumps(data) + Path("job.toml").read_text()
    run = nbtrain.train("job.toml", Log())
    assert (run.finished, run.job.method, run.job.learning_rate, run.class_images["generated"]) == (
        True,
        "full",
        2e-6,
        1,
    )


def test_a_class_folder_is_used_once_it_has_pictures(tmp_path):
    flags = "--with_prior_preservation --class_prompt=dog --class_data_dir=others"
    Path("others").mkdir()
    assert job_of("train_dreambooth", flags).class_images is None
    write_files("others", {"a.png": noise_png()})
    assert job_of("train_dreambooth", flags).class_images == str(tmp_path / "others")


def test_the_forks_list_of_concepts():
    listed = [{"instance_prompt": f"a {name}", "class_prompt": "a dog", "instance_data_dir": name} for name in "xy"]
    Path("concepts_list.json").write_text(json.dumps(listed))
    job = Job.from_recipe("train_dreambooth.py --concepts_list=concepts_list.json --with_prior_preservation")
    assert [(one.prompt, one.class_prompt) for one in job.all_concepts] == [("a x", "a dog"), ("a y", "a dog")]


def test_nothing_is_run_and_no_secret_is_read_or_kept(monkeypatch):
    monkeypatch.setenv("PROMPT", "from the environment")
    key = "0123456789abcdef" * 2
    imported = import_recipe(
        f"touch ran\nx = __import__('os').mkdir('ran')\nexport HF_TOKEN={TOKEN}\n!train_dreambooth.py --seed={{x}}"
        ' --instance_prompt="$PROMPT" --output_dir="$(touch ran)" --class_prompt=`mkdir ran` --hub_model_id=$HF_TOKEN'
        f" --wandb_api_key {key} --pretrained_model_name_or_path='https://example.com/a.safetensors?token={key}'"
    )
    assert not Path("ran").exists()
    assert (imported.job.prompt, imported.job.model) == (None, "https://example.com/a.safetensors")
    said = imported.report() + json.dumps(imported.to_json())
    assert "instance_prompt depends on $PROMPT" in said and not any(
        secret in said for secret in (TOKEN, key, "environment")
    )


def test_an_earlier_job_file_is_kept(capsys):
    Path("job.toml").write_text("# mine")
    for _ in range(2):
        assert command(capsys, "import", PLAIN, "--output", "job.toml")[0] == 0
    Path("train.sh").write_text(PLAIN)
    assert command(capsys, "import", "train.sh", "--output", "train.sh")[0] == 2
    assert [file.read_text() for file in Path().glob("job-*")] == ["# mine"]
    assert tomllib.loads(Path("job.toml").read_text())["images"] == "./dog"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", ["not_a_recipe"]),
        ("train.sh", ["recipe_not_found", "train.sh"]),
        ("Dear diary,\nI trained a model.", ["not_a_recipe"]),
        ('{"learning_rate": ', ["invalid_json"]),
        ('model = "sd15"\noutput = "run"', ["already_a_job"]),
        ("train_dreambooth_lora_sd3.py --rank=4", ["unsupported_recipe"]),
        ("train_controlnet.py --learning_rate=1e-5", ["unsupported_recipe"]),
        ("python gen_img.py --seed 1 --network_module networks.lora", ["not_a_recipe"]),
        ("train_dreambooth_flux.py --seed=1", ["too_large_to_train_whole"]),
        ("train_dreambooth.py --learning_rate=fast", ["not_a_number", "learning_rate", "'fast'"]),
        ("train_dreambooth.py --train_batch_size=0", ["recipe_makes_no_job", "batch_size"]),
        ("x" * 5_000_000, ["over_the_limit"]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else value[0],
)
def test_what_is_no_recipe_is_refused(source, expected):
    with refused(*expected):
        Job.from_recipe(source)


def test_variables_cannot_grow_without_bound():
    imported = import_recipe("A=xxxxxxxxxx\n" + "A=$A$A$A$A\n" * 40 + "train_dreambooth.py --instance_prompt=$A")
    assert imported.job.prompt is None and "too long" in imported.report()


def test_cd_leads_to_the_photos_whose_caption_files_the_script_never_read(tmp_path):
    write_files("work/dog", {"a.png": noise_png(), "a.txt": "a caption"})
    job = Job.from_recipe(f"%cd work\n!python {PLAIN}".replace("sd15", "practice"))
    assert job.output == str(tmp_path / "work/out/dog")
    assert [photo.caption for photo in nbtrain.check(job).photos] == ["a sks dog"]


@pytest.mark.parametrize(
    "line",
    [
        'os.environ["WANDB_API_KEY"] = "{}"', "!wandb login --relogin {}", "wandb.login(key='{}')",
        "%env WANDB_API_KEY {}", "export WANDB_KEY={}", '"huggingface_token": "{}",', "--wandb_api_key {}",
    ],
)  # fmt: skip
def test_a_paste_box_loses_keys_and_nothing_else(line):
    key = "0123456789abcdef" * 2
    rest = f'instance_token = "ohwxperson"\n--keep_tokens 1 --vae=/monkey/{key} --hub_token=$HF_TOKEN\n'
    assert without_secrets(rest + line.format(key)) == rest + line.format("...")


def test_instruct_pix2pix():
    job = nbtrain.Job.from_recipe(
        "accelerate launch --mixed_precision=fp16 train_instruct_pix2pix.py --pretrained_model_name_or_path=sd15"
        " --dataset_name=maker/edits --original_image_column=sharp_not --edited_image_column=sharp --random_flip"
        " --edit_prompt_column=words --max_train_steps=15000 --conditioning_dropout_prob=0.1 --val_image_url=a.png"
    )
    assert (job.images, job.sources, job.image_column, job.caption_column) == (
        "maker/edits",
        "sharp_not",
        "sharp",
        "words",
    )
    assert (job.method, job.resolution, job.batch_size, job.learning_rate, job.steps) == ("full", 256, 16, 1e-4, 15000)
    assert (job.caption_dropout, job.source_dropout, job.lr_schedule, job.flip) == (0.1, 0.1, "constant", True)
    bare = nbtrain.Job.from_recipe("python train_instruct_pix2pix.py --train_data_dir=pairs")
    assert (bare.sources, bare.source_dropout, bare.epochs) == ("auto", 0, 100)
    with refused("unsupported_recipe"):
        nbtrain.Job.from_recipe("python train_instruct_pix2pix_sdxl.py --train_data_dir=pairs")


def test_kleins_image_to_image():
    job = nbtrain.Job.from_recipe(
        "accelerate launch train_dreambooth_lora_flux2_klein_img2img.py --dataset_name=maker/edits --rank=16"
        " --pretrained_model_name_or_path=black-forest-labs/FLUX.2-klein-base-4B --image_column=output"
        " --cond_image_column=file_name --caption_column=instruction --max_train_steps=1000"
    )
    assert (job.sources, job.image_column, job.caption_column) == ("file_name", "output", "instruction")
    assert (job.method, job.rank, job.alpha, job.resolution, job.source_dropout) == ("lora", 16, 4, 512, 0)

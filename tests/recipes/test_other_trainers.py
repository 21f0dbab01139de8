"""The recipes of ai-toolkit, musubi-tuner and OneTrainer, and those that are refused by name."""

import json
from pathlib import Path

import pytest
import yaml
from support.helpers import noise_png, refused, write_files

from nbtrain.recipes.importing import import_recipe
from nbtrain.recipes.trainers import ai_toolkit
from nbtrain.recipes.translation import Translation

AI_TOOLKIT = """---
job: extension
config:
  name: mug_v1
  process:
    - type: sd_trainer
      training_folder: out
      trigger_word: zwx
      network: {type: lora, linear: 8, linear_alpha: 2}
      datasets:
        - folder_path: mugs
          caption_dropout_rate: 0.1
          resolution: [512, 768]
      train:
        steps: 900
        lr: 2e-4  # YAML reads this as text
        optimizer: adamw8bit
        ema_config: {use_ema: true, ema_decay: 0.98}
        made_up: 3
      model:
        name_or_path: Tongyi-MAI/Z-Image
        arch: zimage
        quantize: true
      sample:
        width: 768
        guidance_scale: 4
        seed: 5
        walk_seed: true
        prompts:
          - "[trigger] on a desk"
          - "[name] in snow --h 1024 --m 0.5"
"""
MUSUBI_DATA = "[general]\nresolution = [768, 768]\nbatch_size = 2\n[[datasets]]\nimage_directory = 'mugs'\n"
ONETRAINER = {"model_type": "STABLE_DIFFUSION_XL_10_BASE", "training_method": "LORA"}
TURBO_ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"


def values(job, expected):
    return {name: getattr(job, name) for name in expected}


def ai_toolkit_with(**sections):
    tree = yaml.safe_load(AI_TOOLKIT)
    tree["config"]["process"][0] |= sections
    return yaml.safe_dump(tree)


def test_ai_toolkits_config(tmp_path):
    imported = import_recipe(AI_TOOLKIT)
    expected = {
        "model": "Tongyi-MAI/Z-Image", "method": "lora", "images": str(tmp_path / "mugs"), "rank": 8, "alpha": 8,
        "output": str(tmp_path / "out/mug_v1"), "trigger": "zwx", "add_trigger": True, "resolution": 768, "steps": 900,
        "learning_rate": 2e-4, "ema": True, "ema_decay": 0.98, "caption_dropout": 0.1, "guidance": 3,
        "preview_prompts": ("zwx on a desk --w 768 --h 512 --d 5", "mug_v1 in snow --w 768 --h 1024 --d 6"),
    }  # fmt: skip
    assert values(imported.job, expected) == expected
    assert imported.recipe.dropped.keys() == {
        "network.linear_alpha", "the smaller sizes in datasets.resolution", "--m in sample.prompts", "train.made_up",
    }  # fmt: skip
    assert "model.quantize" in imported.recipe.planned

    write_files(".", {"mug.yaml": AI_TOOLKIT})
    for source in (json.dumps(yaml.safe_load(AI_TOOLKIT)), f"```yaml\n{AI_TOOLKIT}```", "python run.py mug.yaml"):
        assert import_recipe(source).job == imported.job


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"network": {"type": "lokr", "lokr_factor": 8}}, {"adapter": "lokr", "lokr_factor": 8, "rank": 1024}),
        ({"network": {"type": "lokr", "lokr_full_rank": False, "linear": 16}}, {"adapter": "lokr", "rank": 16}),
        ({"network": {"type": "dora"}}, {"dora": True, "rank": 4}),
        (
            {"model": {"is_xl": True}, "network": {"linear": 8, "conv": 4}},
            {"model": "sdxl", "alpha": 1, "conv_rank": 4},
        ),
        ({"model": {"arch": "sd15"}, "network": None}, {"model": "sd15", "method": "full"}),
        (
            {"model": {"arch": "sd15"}, "network": None, "embedding": {"trigger": "qq", "tokens": 2}},
            {"method": "embedding", "trigger": "qq", "embedding_vectors": 2},
        ),
        ({"model": {"arch": "flux2_klein_9b"}}, {"model": "flux2-klein-9b"}),
        ({"model": {"arch": "qwen_image_2", "name_or_path": "Comfy-Org/Qwen-Image-2.1"}}, {"model": "qwen-image-2.1"}),
        (
            {"model": {"arch": "zimage:turbo", "name_or_path": "z-image-turbo", "assistant_lora_path": TURBO_ADAPTER}},
            {"model": "z-image-turbo", "training_adapter": TURBO_ADAPTER},
        ),
        ({"model": {"arch": "krea2", "name_or_path": "krea/Krea-2-Turbo"}}, {"training_adapter": "off"}),
        ({"train": {"steps": 800, "gradient_accumulation_steps": 4}}, {"steps": 200, "gradient_accumulation": 4}),
        ({"train": {"steps": 800, "gradient_accumulation": 4}}, {"steps": 800, "gradient_accumulation": 4}),
        ({"train": {"optimizer": "prodigy", "lr": 1e-4}}, {"optimizer": "prodigy", "learning_rate": 1}),
        ({"train": {"optimizer": "adafactor", "lr": 3e-4}}, {"optimizer": "adafactor", "learning_rate": 3e-4}),
        ({"train": {"lr_scheduler": "linear"}}, {"lr_schedule": "constant"}),
        ({"train": {"cache_text_embeddings": True}}, {"caption_dropout": 0}),
        (
            {"train": {"diff_output_preservation": True, "diff_output_preservation_class": "mug"}},
            {"prior_teacher": True, "class_prompt": "mug", "num_class_images": 0},
        ),
        (
            {"datasets": [{"folder_path": "mugs"}, {"folder_path": "cups", "is_reg": True, "default_caption": "mug"}]},
            {"class_prompt": "mug", "steps": 450, "concepts": ()},
        ),
    ],
)
def test_it_means_what_ai_toolkit_meant(sections, expected):
    assert values(import_recipe(ai_toolkit_with(**sections)).job, expected) == expected


def test_control_folders_become_sources(tmp_path):
    data_set = {"folder_path": "after", "control_path_1": "before", "control_path_2": "style"}
    tree = yaml.safe_load(ai_toolkit_with(model={"arch": "flux2_klein_4b"}, datasets=[data_set]))
    recipe = Translation(ai_toolkit.options_of(tree), [tmp_path])
    ai_toolkit.translate(recipe)
    assert recipe.settings["sources"] == [str(tmp_path / "before"), str(tmp_path / "style")]
    command = "flux_2_train_network.py --model_version klein-base-4b --dit gone"
    assert import_recipe(command, f"{MUSUBI_DATA}control_directory = 'before'").job.sources == str(tmp_path / "before")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "zimage_train_network.py --dit z.safetensors --network_dim 32 --max_train_epochs 3",
            {"model": "z-image", "rank": 32, "alpha": 1, "epochs": 3, "batch_size": 2, "resolution": 768},
        ),
        (
            "zimage_train_network.py --dit z_image_turbo.safetensors --base_weights turbo_training_adapter.safetensors",
            {"model": "z-image-turbo", "training_adapter": "auto"},
        ),
        ("zimage_train_network.py --dit z_image_turbo.safetensors", {"training_adapter": "off"}),
        ("flux_2_train_network.py --dit a --model_version klein-base-4b", {"model": "flux2-klein"}),
        ("flux_2_train_network.py --dit a --model_version klein-base-9b", {"model": "flux2-klein-9b"}),
        ("flux_2_train_network.py --dit a --model_version klein-4b", {"model": "black-forest-labs/FLUX.2-klein-4B"}),
        ("qwen_image_21_train_network.py --dit a", {"model": "qwen-image-2.1", "train_text_encoder": False}),
        (
            "krea2_train_network.py --dit a --network_module networks.lokr --network_args factor=4",
            {"model": "krea2", "adapter": "lokr", "lokr_factor": 4},
        ),
        ("krea2_train_network.py --dit a --timestep_sampling shift --discrete_flow_shift 2.5", {"timestep_shift": 2.5}),
    ],
)
def test_it_means_what_musubi_meant(line, expected):
    job = import_recipe(f"accelerate launch src/musubi_tuner/{line}", MUSUBI_DATA).job
    assert values(job, expected) == expected
    assert Path(job.images).name == "mugs"


def test_musubis_config_takes_its_model_from_the_network_module():
    write_files(".", {"data.toml": MUSUBI_DATA, "looks.txt": "a mug --l 5 --fs 3"})
    config = (
        "dit = 'a'\nnetwork_module = 'networks.lora_zimage'\ndataset_config = 'data.toml'\nsample_prompts = 'looks.txt'"
    )
    imported = import_recipe(config)
    assert (imported.job.model, imported.job.resolution, imported.job.guidance) == ("z-image", 768, 4)
    assert "--fs in sample_prompts" in imported.recipe.dropped


def test_a_missing_de_turbo_file_is_not_replaced_by_a_preset():
    job = import_recipe("zimage_train_network.py --dit z_image_de_turbo_v1.safetensors").job
    assert Path(job.model).name == "z_image_de_turbo_v1.safetensors"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {},
            {"model": "sdxl", "method": "lora", "rank": 16, "alpha": 1, "conv_rank": 16, "epochs": 100}
            | {"learning_rate": 3e-6, "warmup_steps": 200, "train_text_encoder": True},
        ),
        ({"layer_filter_preset": "attn-only"}, {"targets": "attention", "conv_rank": None}),
        (
            {"training_method": "FINE_TUNE", "text_encoder": {"train": False}},
            {"method": "full", "train_text_encoder": False},
        ),
        ({"peft_type": "LOHA", "lora_rank": 8}, {"adapter": "loha", "rank": 8}),
        (
            {"peft_type": "LOKR", "lokr_dim": 4, "lokr_decompose_factor": 8},
            {"adapter": "lokr", "rank": 4, "lokr_factor": 8},
        ),
        ({"peft_type": "LOKR", "lokr_full_matrix": True}, {"rank": 1024, "alpha": 1024}),
        ({"lora_decompose": True}, {"dora": True}),
        (
            {"training_method": "EMBEDDING", "embedding": {"placeholder": "<mug>", "token_count": 3}},
            {"method": "embedding", "trigger": "<mug>", "embedding_vectors": 3},
        ),
        ({"additional_embeddings": [{"placeholder": "zwx"}]}, {"method": "lora", "embedding_vectors": 1}),
        (
            {"optimizer": {"optimizer": "ADAFACTOR"}, "learning_rate": 1e-4},
            {"optimizer": "adafactor", "learning_rate": 1e-4},
        ),
        ({"learning_rate": 1e-4, "batch_size": 4, "learning_rate_scaler": "BATCH"}, {"learning_rate": 2e-4}),
        ({"unet": {"learning_rate": 1e-4}}, {"learning_rate": 1e-4, "text_encoder_learning_rate": 3e-6}),
        ({"gradient_accumulation_steps": 4, "resolution": "512,1024"}, {"warmup_steps": 50, "resolution": 1024}),
        (
            {"rescale_noise_scheduler_to_zero_terminal_snr": True},
            {"zero_terminal_snr": True, "prediction_type": "v_prediction"},
        ),
        ({"loss_weight_fn": "MIN_SNR_GAMMA"}, {"min_snr_gamma": 5}),
        (
            {"samples": [{"prompt": "a mug", "seed": 1}, {"prompt": "no", "enabled": False}]},
            {"preview_prompts": ("a mug --d 1",)},
        ),
        ({"model_type": "Z_IMAGE", "timestep_distribution": "LOGIT_NORMAL"}, {"model": "z-image", "timestep_shift": 1}),
    ],
)
def test_it_means_what_onetrainer_meant(settings, expected):
    assert values(import_recipe(json.dumps(ONETRAINER | settings)).job, expected) == expected


def test_onetrainers_concepts_are_found_beside_its_config(tmp_path):
    files = {"mug.json": json.dumps(ONETRAINER), "concepts.json": '[{"path": "mugs"}]', "mugs/a.png": noise_png()}
    write_files(".", files)
    assert import_recipe("python scripts/train.py --config-path mug.json").job.images == str(tmp_path / "mugs")


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("wan_train_network.py --dit a", "a video model"),
        ("qwen_image_train_network.py --dit a", "Qwen-Image 20B"),
        ("flux_2_train_network.py --dit a", "FLUX.2 dev"),
        ("flux_kontext_train_network.py --dit a", "Kontext"),
        ("[[datasets]]\nvideo_directory = 'clips'", "videos"),
        ("flux_train_network.py --model_type chroma --seed 1", "Chroma"),
        ("flux_train_network.py --pretrained_model_name_or_path flux1-schnell.safetensors", "schnell"),
        ("network_module = 'networks.lora_sd3'", "SD3"),
        ("network_dim = 4\ngemma2 = 'a.safetensors'", "lumina"),
        ("train_network.py --network_module networks.oft", "oft"),
        ("train_network.py --network_module networks.lora_fa", "lora_fa"),
        ("train_network.py --network_module lycoris.kohya --network_args algo=ia3", "ia3"),
        ("train_network.py --network_module lycoris.kohya --network_args algo=lokr dora_wd=True", "dora_wd"),
        ("train_network.py --unet_lr 0 --text_encoder_lr 5e-5", "text encoder alone"),
        ("train_textual_inversion_XTI.py --seed 1", "XTI"),
        ("train_custom_diffusion.py --instance_prompt=dog", "train_custom_diffusion.py"),
        ("train_dreambooth.py --pretrained_model_name_or_path=DeepFloyd/IF-I-XL-v1.0", "DeepFloyd"),
        ("train_dreambooth_lora_flux_advanced.py --train_text_encoder_ti", "an embedding for flux1"),
        (ai_toolkit_with(model={"arch": "wan22_14b"}), "a video model"),
        (ai_toolkit_with(model={"is_flux": True, "name_or_path": "ostris/Flex.1-alpha"}), "flex"),
        (ai_toolkit_with(type="concept_slider"), "concept_slider"),
        (ai_toolkit_with(datasets=[{"folder_path": "a", "control_path": "b"}]), "control pictures"),
        (json.dumps(ONETRAINER | {"model_type": "SANA"}), "SANA"),
        (json.dumps(ONETRAINER | {"model_type": "FLUX_2", "base_model_name": "a/FLUX.2-dev"}), "FLUX.2 dev"),
        (json.dumps(ONETRAINER | {"training_method": "FINE_TUNE_VAE"}), "FINE_TUNE_VAE"),
        (json.dumps(ONETRAINER | {"peft_type": "OFT_2"}), "OFT_2"),
        ("micro_batch_size_per_gpu = 1\n[model]\ntype = 'sdxl'", "diffusion-pipe"),
        ("deepspeed --num_gpus=1 train.py --deepspeed --config mine.toml", "diffusion-pipe"),
        ('{"--model_family": "flux", "--learning_rate": 1e-4}', "SimpleTuner"),
        ('{"ss_learning_rate": "1e-4", "ss_base_model_version": "wan2.1"}', "a video model"),
    ],
    ids=lambda value: value[:24],
)
def test_what_nbtrain_lacks_is_refused_by_name(source, name):
    with refused("unsupported_recipe", name):
        import_recipe(source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('{"learning_rate": 1e-4, "resolution": 512, "seed": 1}', ["not_a_recipe"]),
        ("max_train_epochs = 3\nlearning_rate = 1e-4", ["incomplete_recipe"]),
        (MUSUBI_DATA, ["incomplete_recipe"]),
        ('[{"path": "mugs"}]', ["incomplete_recipe"]),
        ("python run.py gone.yaml", ["config_file_not_found", "gone.yaml"]),
        (AI_TOOLKIT.replace("  name:", "\tname:"), ["invalid_yaml", "line 4"]),
        ("job: &a [*a]\nconfig:\n  name: a", ["invalid_yaml"]),
        (ai_toolkit_with(datasets="mugs"), ["invalid_recipe_layout", "datasets"]),
        (ai_toolkit_with(train={"steps": "many"}), ["not_a_number", "train.steps"]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else value[0],
)
def test_what_leaves_a_doubt_is_refused(source, expected):
    with refused(*expected):
        import_recipe(source)

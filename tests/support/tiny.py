"""Tiny random models of each family, saved by stock diffusers."""

import functools
import json
from pathlib import Path

from PIL import Image

from support import tiny_flux, tiny_qwen

TRANSFORMERS = ["flux2-klein", "flux1", "z-image", "anima", "krea2", "qwen-image-2.1", "flux3-klein"]


class Models:
    """The folders of tiny models by family, as in `models["sd15"]`. Each is built when it is first asked for."""

    def __init__(self, home):
        self.home = home
        self.folder = functools.cache(self._save)

    def __getitem__(self, family):
        return self.folder(family)

    def with_checker(self, threshold):
        """Return an SD1 model whose safety checker flags every picture at a threshold of -2, and none at 2."""
        return self.folder("sd15", threshold)

    def _save(self, family, threshold=None):
        folder = self.home / f"{family}-{threshold}"
        pipeline(family, threshold).save_pretrained(str(folder))
        return folder


def pipeline(family, threshold=None):
    """Build a family's tiny pipeline, with the same weights every time."""
    import torch

    if family in tiny_qwen.PIPELINES:
        torch.manual_seed(0)
        return tiny_qwen.PIPELINES[family]()
    if family.startswith("flux"):
        return tiny_flux.pipeline(family)
    return stable_diffusion(family, threshold)


def stable_diffusion(family, threshold):
    """Build a tiny SD1.5, SD2.1 or SDXL pipeline. With a `threshold`, it has a safety checker."""
    import diffusers
    import torch
    import transformers

    from nbtrain.worker.practice.architecture import build_tokenizer

    torch.manual_seed(0)
    tokenizer = build_tokenizer()
    ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }

    def text_config(width):
        sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 2 * width}
        return transformers.CLIPTextConfig(
            vocab_size=len(tokenizer), num_hidden_layers=3, num_attention_heads=2, **sizes, **ids
        )

    unet = {
        "sd15": {"cross_attention_dim": 16},
        "sd21": {"cross_attention_dim": 16, "use_linear_projection": True, "upcast_attention": True},
        "sdxl": {
            "cross_attention_dim": 40,
            "use_linear_projection": True,
            "transformer_layers_per_block": (1, 2),
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 4,
            "projection_class_embeddings_input_dim": 48,
        },
    }[family]
    schedule = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    parts = {
        "unet": diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(16, 32),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            attention_head_dim=2,
            norm_num_groups=4,
            **unet,
        ),
        "vae": diffusers.AutoencoderKL(
            block_out_channels=(8, 8, 16),
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            norm_num_groups=4,
            sample_size=32,
            scaling_factor=0.5,
        ),
        "text_encoder": transformers.CLIPTextModel(text_config(16)),
        "tokenizer": tokenizer,
        "scheduler": {
            "sd15": lambda: diffusers.PNDMScheduler(skip_prk_steps=True, **schedule),
            "sd21": lambda: diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **schedule),
            "sdxl": lambda: diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **schedule),
        }[family](),
    }
    if family == "sdxl":
        second = build_tokenizer()
        second.pad_token = "!"
        return diffusers.StableDiffusionXLPipeline(
            **parts, text_encoder_2=transformers.CLIPTextModelWithProjection(text_config(24)), tokenizer_2=second
        )
    checker = extractor = None
    if threshold is not None:
        from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker

        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        }
        checker = StableDiffusionSafetyChecker(
            transformers.CLIPConfig(vision_config=vision, text_config=text_config(16).to_dict(), projection_dim=8)
        )
        checker.concept_embeds_weights.data.fill_(threshold)
        extractor = transformers.CLIPImageProcessorPil(
            size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
        )
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=checker, feature_extractor=extractor, requires_safety_checker=False
    )


def stock(folder, lora=None):
    """Load a model with diffusers' own pipeline, set to the sampler that nbtrain uses."""
    import diffusers

    index = json.loads(next(Path(folder).glob("*model_index.json")).read_text())
    if index["_class_name"].startswith(("QwenImage21", "Flux3")):
        pipe = tiny_qwen.stock_seeing(folder, index)
    elif index["_class_name"].startswith("Anima"):
        pipe = tiny_qwen.stock_anima(folder)
    else:
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    if hasattr(pipe, "unet"):
        pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.set_progress_bar_config(disable=True)
    if lora:
        pipe.load_lora_weights(lora)
    return pipe


def stock_picture(pipe, prompt, seed, job, **options):
    """Generate one image with diffusers' pipeline, at the job's steps and guidance."""
    import diffusers
    import torch

    generator = torch.Generator().manual_seed(seed)
    options = {
        "num_inference_steps": job.sample_steps,
        "guidance_scale": job.guidance,
        "generator": generator,
    } | options
    if isinstance(pipe, diffusers.Flux3DistilledModularPipeline):
        del options["guidance_scale"]
    elif isinstance(pipe, diffusers.ModularPipeline):
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(options.pop("guidance_scale")))
    if isinstance(pipe, diffusers.QwenImage21Pipeline):
        options |= {"true_cfg_scale": options.pop("guidance_scale"), "output_resolution": options["height"]}
        # It is laid on white before it is rounded, or the alpha's rounding would add to the colours'.
        pixels = pipe(prompt=prompt, output_type="np", **{"negative_prompt": ""} | options).images[0]
        on_white = 1 + (pixels[..., :3] - 1) * pixels[..., 3:]
        return Image.fromarray((255 * on_white).round().astype("uint8"))
    return pipe(prompt=prompt, **options).images[0]


def overflow_vae(folder, target):
    """Copy a model, with a VAE whose inner activations are fine in fp32 and too large for fp16."""
    import shutil

    from safetensors.torch import load_file, save_file

    shutil.copytree(folder, target)
    file = target / "vae" / "diffusion_pytorch_model.safetensors"
    weights = load_file(file)
    for name in weights:
        if name in ("encoder.conv_in.weight", "decoder.conv_in.weight"):
            weights[name] = weights[name].sign() * 60000
    save_file(weights, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)
    return target

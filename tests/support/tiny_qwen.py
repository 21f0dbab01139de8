"""Tiny random pipelines of the families that read Qwen3 or Qwen3-VL, made of the real classes."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

from support.tiny_flux import CHAT, VAE, qwen_config, qwen_tokenizer, t5_tokenizer


def z_image():
    """Build a tiny Z-Image."""
    import diffusers
    import transformers

    tokenizer = qwen_tokenizer()
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=48,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=3,
        n_kv_heads=3,
        cap_feat_dim=8,
        axes_dims=[4, 6, 6],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.data.normal_()
    return diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0),
        diffusers.AutoencoderKL(**VAE, scaling_factor=0.4, shift_factor=0.1),
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**qwen_config(tokenizer, 3))),
        tokenizer,
        transformer,
    )


def anima():
    """Build a tiny Anima, which is a modular pipeline."""
    import diffusers
    import transformers

    tokenizer = qwen_tokenizer()
    second = t5_tokenizer()
    pipe = diffusers.AnimaAutoBlocks().init_pipeline()
    pipe.update_components(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=video_vae(),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**qwen_config(tokenizer, 2))),
        tokenizer=tokenizer,
        t5_tokenizer=second,
        text_conditioner=diffusers.AnimaTextConditioner(
            source_dim=8,
            target_dim=16,
            model_dim=16,
            num_layers=1,
            num_attention_heads=2,
            target_vocab_size=len(second),
        ),
        transformer=diffusers.CosmosTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=16,
            num_layers=2,
            text_embed_dim=16,
            adaln_lora_dim=8,
            rope_scale=(1.0, 4.0, 4.0),
            extra_pos_embed_type=None,
        ),
    )
    return pipe


def krea2():
    """Build a tiny Krea 2."""
    import diffusers
    import transformers

    tokenizer = qwen_tokenizer()
    # With these, five tokens follow a caption, as they do with the real tokenizer.
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "assistant"])
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
    text = transformers.Qwen3VLConfig(text_config=qwen_config(tokenizer, 4), vision_config=vision)
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=64,
        timestep_embed_dim=16,
        text_hidden_dim=8,
        num_text_layers=2,
        text_num_attention_heads=2,
        text_num_key_value_heads=1,
        text_intermediate_size=16,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 6, 6),
    )
    for name, weight in transformer.named_parameters():
        if "norm" in name or "table" in name:
            weight.data.normal_(std=0.5)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    return diffusers.Krea2Pipeline(
        scheduler, video_vae(), transformers.Qwen3VLModel(text), tokenizer, transformer, (1, 3)
    )


def seeing_encoder(tokenizer, layers):
    """Build a tiny Qwen3-VL whose vision tower works."""
    import transformers

    ids = {
        "image_token_id": tokenizer.convert_tokens_to_ids("<|image_pad|>"),
        "vision_start_token_id": tokenizer.convert_tokens_to_ids("<|vision_start|>"),
        "vision_end_token_id": tokenizer.convert_tokens_to_ids("<|vision_end|>"),
    }
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = qwen_config(tokenizer, layers) | {"head_dim": 8, "rope_parameters": rope}
    vision = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 8,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
        "initializer_range": 0.2,
    }
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    return transformers.Qwen3VLForConditionalGeneration(config).eval()


def seeing_tokenizer():
    """Build a tokenizer with Qwen3-VL's special tokens."""
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"])
    tokenizer.chat_template = CHAT.replace(
        "{{ m.content }}", "{{ m.content if m.content is string else m.content[0].text }}"
    )
    return tokenizer


class Processor:
    """Stands in for `Qwen3VLProcessor`, which cannot be built without torchvision."""

    def __init__(self, tokenizer):
        import transformers

        self.tokenizer = tokenizer
        self.image_processor = transformers.Qwen2VLImageProcessorPil(
            patch_size=16,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
            size={"shortest_edge": 1024, "longest_edge": 2**24},
        )

    def apply_chat_template(self, messages, tokenize, **options):
        made = self.tokenizer.apply_chat_template(messages, tokenize=tokenize, **options)
        return [made] if tokenize else made

    def __call__(self, text, images=None, **options):
        import transformers

        pixels = {}
        if images:
            pixels = self.image_processor(images, return_tensors="pt")
            counts = iter(pixels["image_grid_thw"].prod(1) // 4)
            text = [re.sub(r"<\|image_pad\|>", lambda match: match[0] * int(next(counts)), one) for one in text]
        tokens = self.tokenizer(text, **options)
        is_image = tokens["input_ids"] == self.tokenizer.convert_tokens_to_ids("<|image_pad|>")
        return transformers.BatchFeature({**tokens, **pixels, "mm_token_type_ids": is_image.long()})


class SeeingParts:
    """The parts of a family that reads Qwen3-VL, saved as its makers lay them out."""

    def __init__(self, pipeline, tokenizer_folder, **parts):
        self.pipeline = pipeline
        self.tokenizer_folder = tokenizer_folder
        self.parts = parts
        vars(self).update(parts)

    def save_pretrained(self, folder):
        index = {"_class_name": self.pipeline}
        for name, part in self.parts.items():
            part.save_pretrained(f"{folder}/{name}")
            index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
        processor = Processor(seeing_tokenizer())
        processor.tokenizer.save_pretrained(f"{folder}/{self.tokenizer_folder}")
        processor.image_processor.save_pretrained(f"{folder}/{self.tokenizer_folder}")
        name = "modular_model_index.json" if "Modular" in self.pipeline else "model_index.json"
        Path(folder, name).write_text(json.dumps(index))


def qwen_image():
    """Build the parts of a tiny Qwen-Image-2.1."""
    import diffusers

    transformer = diffusers.QwenImage21Transformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        context_in_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    transformer.txt_in.text_norm.weight.data.normal_(std=0.5)
    transformer.modulation[1].weight.data *= 8  # or the gates would hide the blocks
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [2.0, 1.5, 0.7, 1.0]}
    vae = diffusers.AutoencoderKLQwenImage21(
        base_dim=4, decoder_base_dim=8, z_dim=4, dim_mult=[1, 1, 2, 2, 2], num_res_blocks=1, **statistics
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
    )
    encoder = seeing_encoder(seeing_tokenizer(), 2)
    parts = {"transformer": transformer, "vae": vae, "text_encoder": encoder, "scheduler": scheduler}
    return SeeingParts("QwenImage21Pipeline", "processor", **parts)


def flux3(is_distilled=False):
    """Build the parts of a tiny FLUX.3 klein. Its repo has neither a tokenizer's folder nor a scheduler's."""
    import diffusers

    transformer = diffusers.Flux3Transformer2DModel(
        in_channels=16,
        cond_in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=64,
        timestep_channels=16,
        axes_dims_rope=(4, 4, 4, 4),
        flow_map=is_distilled,
    )
    for name, weight in transformer.named_parameters():
        if "modulations" in name:
            weight.data *= 8  # or the gates would hide the blocks
    vae = diffusers.AutoencoderKLFlux2(**VAE)
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    pipeline = "Flux3DistilledModularPipeline" if is_distilled else "Flux3ModularPipeline"
    encoder = seeing_encoder(seeing_tokenizer(), 33)
    return SeeingParts(pipeline, "text_encoder", transformer=transformer, vae=vae, text_encoder=encoder)


def stock_seeing(folder, index):
    """Load the pipeline of Qwen-Image-2.1 or FLUX.3 around the stand-in for its processor."""
    import diffusers
    import transformers

    libraries = {"diffusers": diffusers, "transformers": transformers}
    parts = {}
    for name, (library, kind) in ((name, entry) for name, entry in index.items() if name[0] != "_"):
        parts[name] = getattr(libraries[library], kind).from_pretrained(f"{folder}/{name}")
    processor = Processor(seeing_tokenizer())
    if index["_class_name"] == "QwenImage21Pipeline":
        return diffusers.QwenImage21Pipeline(**parts, processor=processor)
    blocks = getattr(diffusers, index["_class_name"].replace("ModularPipeline", "AutoBlocks"))()
    blocks.sub_blocks.pop("prompt_upsampler")
    pipe = blocks.init_pipeline()
    pipe.update_components(**parts)
    pipe.register_components(tokenizer=processor)
    return pipe


def video_vae():
    """Build a tiny version of Qwen-Image's VAE."""
    import diffusers

    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [2.0, 1.5, 0.7, 1.0]}
    return diffusers.AutoencoderKLQwenImage(base_dim=8, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def stock_anima(folder):
    """Load Anima's pipeline, with a stand-in for torchvision, which it needs only to resize a mask of zeros."""
    import diffusers
    from diffusers.models.transformers import transformer_cosmos
    from torch.nn.functional import interpolate

    if not hasattr(transformer_cosmos, "transforms"):
        transformer_cosmos.transforms = SimpleNamespace(
            functional=SimpleNamespace(
                resize=lambda mask, size, interpolation: interpolate(mask, size, mode=interpolation)
            ),
            InterpolationMode=SimpleNamespace(NEAREST="nearest"),
        )
    pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
    pipe.load_components()
    return pipe


PIPELINES = {
    "z-image": z_image,
    "anima": anima,
    "krea2": krea2,
    "qwen-image-2.1": qwen_image,
    "flux3-klein": flux3,
    "flux3-distilled": lambda: flux3(is_distilled=True),
}

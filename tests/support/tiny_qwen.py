"""Tiny random pipelines of Z-Image, Anima and Krea 2, made of the real classes."""

from types import SimpleNamespace

from support.tiny_flux import VAE, qwen_config, qwen_tokenizer, t5_tokenizer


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


PIPELINES = {"z-image": z_image, "anima": anima, "krea2": krea2}

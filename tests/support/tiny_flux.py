"""Tiny random FLUX pipelines, made of the real classes."""

import shutil
import string

CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
VAE = {
    "block_out_channels": (8, 8, 8, 8),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 4,
    "sample_size": 64,
}
TRANSFORMER = {
    "in_channels": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
}


def pipeline(family):
    """Build the tiny pipeline of FLUX.1 or FLUX.2 klein."""
    import diffusers
    import torch

    torch.manual_seed(0)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    if family == "flux1":
        return flux1(scheduler)
    return klein(scheduler)


def qwen_tokenizer():
    """Build a Qwen tokenizer that spells every text out in bytes."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    symbols = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(vocab={symbol: index for index, symbol in enumerate(symbols)}, merges=[])
    tokenizer.chat_template = CHAT
    return tokenizer


def qwen_config(tokenizer, layers):
    """Return the config of a tiny Qwen language model."""
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 8,
        "intermediate_size": 16,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 4,
        "initializer_range": 0.2,
        "tie_word_embeddings": True,
    }


def t5_tokenizer():
    """Build a T5 tokenizer with one token for each letter."""
    import transformers

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def klein(scheduler):
    """Build a tiny FLUX.2 klein. Its text encoder has enough layers for all that the model reads."""
    import diffusers
    import transformers

    tokenizer = qwen_tokenizer()
    text = transformers.Qwen3Config(**qwen_config(tokenizer, 29))
    vae = diffusers.AutoencoderKLFlux2(**VAE)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    transformer = diffusers.Flux2Transformer2DModel(
        **TRANSFORMER, joint_attention_dim=24, axes_dims_rope=(4, 4, 4, 4), guidance_embeds=False
    )
    return diffusers.Flux2KleinPipeline(scheduler, vae, transformers.Qwen3ForCausalLM(text), tokenizer, transformer)


def flux1(scheduler):
    """Build a tiny FLUX.1 with distilled guidance."""
    import diffusers
    import transformers

    from nbtrain.worker.practice.architecture import build_tokenizer

    tokenizer = build_tokenizer()
    second = t5_tokenizer()
    clip = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    t5 = transformers.T5Config(
        vocab_size=len(second), d_model=24, d_ff=32, d_kv=4, num_heads=2, num_layers=2, feed_forward_proj="gated-gelu"
    )
    return diffusers.FluxPipeline(
        scheduler,
        diffusers.AutoencoderKL(
            **VAE, scaling_factor=0.4, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False
        ),
        transformers.CLIPTextModel(clip),
        tokenizer,
        transformers.T5EncoderModel(t5),
        second,
        diffusers.FluxTransformer2DModel(
            **TRANSFORMER,
            joint_attention_dim=24,
            pooled_projection_dim=16,
            axes_dims_rope=(4, 6, 6),
            guidance_embeds=True,
        ),
    )


def scaled(folder, target, part, factors):
    """Copy a model, with a part's weights multiplied by factors that go by the endings of their names."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(folder, target)
    [file] = (target / part).glob("*.safetensors")
    weights = load_file(file)
    for name in weights:
        factor = next((factor for ending, factor in factors.items() if name.endswith(ending)), 1)
        weights[name] = weights[name] * factor
    save_file(weights, file.with_suffix(".new"), {"format": "pt"})
    file.with_suffix(".new").replace(file)
    return target

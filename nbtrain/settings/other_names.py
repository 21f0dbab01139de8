"""The settings of diffusers' and kohya's scripts, and what each means in nbtrain. Imports and hints read this."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto


class Fate(Enum):
    """What an import does with another trainer's setting."""

    RENAMED = auto()
    """Its value carries over as it is."""
    TRANSLATED = auto()
    """An import works the setting out from it, and from the trainer's other settings."""
    PLANNED = auto()
    """The planner decides it."""
    DROPPED = auto()
    """nbtrain has nothing like it."""


@dataclass(frozen=True)
class Meaning:
    """What another trainer's setting is in nbtrain: the `setting` that it maps to, or `why` it is dropped."""

    fate: Fate
    setting: str = ""
    why: str = ""
    idle: tuple[object, ...] = ()
    """Values besides nothing, false and 0 at which it changes nothing."""


# In the next three tables, a key is nbtrain's setting, and its value lists the other trainers' names for it.
_RENAMED = {
    "batch_size": "train_batch_size",
    "caption_column": "caption_column",
    "caption_dropout": "caption_dropout_rate proportion_empty_prompts caption_dropout",
    "checkpoint_every": "checkpointing_steps",
    "dora": "use_dora dora_wd",
    "ema": "use_ema",
    "flip": "random_flip flip_aug",
    "gradient_accumulation": "gradient_accumulation_steps",
    "image_column": "image_column",
    "keep_tags": "keep_tokens",
    "min_snr_gamma": "snr_gamma min_snr_gamma",
    "noise_offset": "noise_offset",
    "prediction_type": "prediction_type",
    "preview_every": "validation_steps",
    "preview_negative_prompt": "negative_prompt save_sample_negative_prompt",
    "repeats": "repeats num_repeats dataset_repeats",
    "shuffle_tags": "shuffle_caption",
    "tag_dropout": "caption_tag_dropout_rate",
}
_TRANSLATED = {
    "alpha": "network_alpha lora_alpha",
    "buckets": "enable_bucket aspect_ratio_buckets use_aspect_ratio_buckets",
    "caption_column": "edit_prompt_column",
    "caption_lines": "enable_wildcard",
    "caption_tokens": "max_token_length",
    "checkpoint_every": "save_every_n_steps save_steps",
    "class_images": "class_data_dir reg_data_dir",
    "class_prompt": "with_prior_preservation class_prompt",
    "clip_skip": "clip_skip",
    "concepts": "concepts_list dataset_config datasets subsets",
    "conv_rank": "conv_dim",
    "epochs": "num_train_epochs max_train_epochs epoch num_epochs",
    "hub_repo": "hub_model_id push_to_hub huggingface_repo_id",
    "image_column": "edited_image_column",
    "images": "instance_data_dir train_data_dir dataset_name image_dir photos",
    "init_lora": "network_weights lora_network_weights",
    "learning_rate": "learning_rate unet_lr lr scale_lr",
    "lr_schedule": "lr_scheduler lr_num_cycles lr_power lr_scheduler_num_cycles lr_scheduler_power",
    "masks": "masked_loss alpha_mask conditioning_data_dir",
    "max_grad_norm": "max_grad_norm",
    "method": "network_module",
    "model": "pretrained_model_name_or_path",
    "noise_offset": "offset_noise",
    "num_class_images": "num_class_images",
    "optimizer": "optimizer optimizer_type optimizer_args",
    "output": "output_dir output_name",
    "prediction_type": "v_parameterization",
    "preview_every": "sample_every_n_steps",
    "preview_prompts": "validation_prompt validation_prompts sample_prompts save_sample_prompt",
    "prior_weight": "prior_loss_weight",
    "prompt": "instance_prompt class_tokens",
    "text_encoder": "clip_l t5xxl qwen3",
    "lokr_factor": "factor",
    "embedding_vectors": "num_vectors num_vectors_per_token num_new_tokens_per_abstraction",
    "embedding_start": "init_word initializer_concept",
    "quantize": "bnb_quantization_config_path",
    "rank": "rank network_dim lora_rank",
    "resolution": "resolution max_resolution",
    "revision": "revision",
    "seed": "seed",
    "source_dropout": "conditioning_dropout_prob",
    "sources": "original_image_column cond_image_column",
    "steps": "max_train_steps",
    "targets": "lora_layers network_args",
    "text_encoder_learning_rate": """text_encoder_lr text_encoder_lr1 learning_rate_text learning_rate_te
        learning_rate_te1""",
    "trackers": "report_to log_with",
    "train_text_encoder": "train_text_encoder network_train_unet_only",
    "zero_terminal_snr": "zero_terminal_snr",
    "vae": "vae ae pretrained_vae_model_name_or_path pretrained_vae_name_or_path",
    "warmup_steps": "lr_warmup_steps lr_warmup",
    "weight_decay": "adam_weight_decay",
}
_PLANNED = {
    "attention": "enable_xformers_memory_efficient_attention xformers diffusers_xformers sdpa mem_eff_attn",
    "gradient_checkpointing": "gradient_checkpointing cpu_offload_checkpointing",
    "micro_batch": "sample_batch_size vae_batch_size text_encoder_batch_size",
    "offload_ema": "offload_ema foreach_ema",
    "optimizer": "use_8bit_adam",
    "precision": """mixed_precision full_fp16 full_bf16 no_half_vae allow_tf32 prior_generation_precision variant
        non_ema_revision fp8_base fp8_base_unet do_fp8_training""",
    "memory_limit": """cache_latents cache_latents_to_disk not_cache_latents cache_text_encoder_outputs
        cache_text_encoder_outputs_to_disk pre_compute_text_embeddings set_grads_to_none offload lowram lowvram highvram
        blocks_to_swap single_blocks_to_swap double_blocks_to_swap split_mode fused_backward_pass fused_optimizer_groups
        deepspeed use_deepspeed mem_eff_save""",
}
# A key is the reason for dropping the names in its value. "name=value" gives a value at which it changes nothing.
_DROPPED = {
    "nbtrain keeps its own logs, caches and workers": """logging_dir log_prefix log_config log_tracker_name
        log_tracker_config wandb_run_name tracker_project_name console_log_level console_log_file console_log_simple
        cache_dir tokenizer_cache_dir cache_info skip_cache_check dataloader_num_workers max_data_loader_n_workers
        persistent_data_loader_workers num_cpu_threads_per_process local_rank debug_dataset debug_loss
        disable_mmap_load_safetensors""",
    "running the job again continues it": """resume resume_from_checkpoint resume_from_huggingface save_state
        save_state_on_train_end initial_epoch initial_step skip_until_initial_step""",
    "checkpoints go by steps and minutes; see checkpoint_every": """save_every_n_epochs save_n_epoch_ratio save_interval
        save_last_n_epochs save_last_n_epochs_state save_last_n_steps save_last_n_steps_state
        checkpoints_total_limit""",
    "previews go by steps; see preview_every": """validation_epochs num_validation_images sample_every_n_epochs
        sample_at_first sample_sampler validation_scheduler final_validation_prompt skip_final_inference
        n_save_sample""",
    "nbtrain chooses the file's layout and metadata; see run.export()": """save_model_as save_precision use_safetensors
        output_kohya_format upcast_before_saving skip_save_text_encoder no_metadata training_comment metadata_title
        metadata_author metadata_description metadata_license metadata_tags metadata_trigger_phrase""",
    "training never uploads; run.push() does": """async_upload huggingface_repo_type huggingface_path_in_repo
        huggingface_repo_visibility save_state_to_huggingface""",
    "nbtrain chooses its own buckets, of the resolution's area": """min_bucket_reso max_bucket_reso bucket_reso_steps
        bucket_no_upscale""",
    "photos are scaled with Lanczos and cropped at their centre": """center_crop random_crop face_crop_aug_range
        image_interpolation_mode resize_interpolation""",
    "nbtrain finds the caption files and tables that lie with the photos": """caption_extension caption_extention
        in_json metadata_file""",
    "the base model brings its own parts and text length": """tokenizer_name tokenizer_max_length
        max_sequence_length t5xxl_max_token_length apply_t5_attn_mask text_encoder_use_attention_mask
        no_token_padding""",
    "the base model's own noise schedule is used": """min_timestep max_timestep=1000 weighting_scheme
        timestep_sampling discrete_flow_shift model_prediction_type guidance_scale sigmoid_scale=1 logit_mean
        logit_std=1 mode_scale=1.29 timestep_bias_strategy do_edm_style_training""",
    "nbtrain adds plain or offset noise only": """multires_noise_iterations multires_noise_discount adaptive_noise_scale
        noise_offset_random_strength ip_noise_gamma ip_noise_gamma_random_strength input_perturbation
        noise_offset_type=original""",
    "the loss is the squared error, which only min_snr_gamma weighs": """loss_type=l2 huber_c=0.1 huber_scale=1
        huber_schedule=snr debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss
        dream_training""",
    "nbtrain has no dropout or norm limit inside a LoRA": """network_dropout lora_dropout rank_dropout module_dropout
        scale_weight_norms""",
    "a part's layers share one rank and one rate": """block_dims block_alphas conv_block_dims conv_block_alphas block_lr
        down_lr_weight mid_lr_weight up_lr_weight loraplus_lr_ratio loraplus_unet_lr_ratio
        loraplus_text_encoder_lr_ratio lora_unet_blocks use_blora train_blocks=all train_double_block_indices=all
        train_single_block_indices=all""",
    "all text encoders train at one rate, for the whole run": """learning_rate_te2 text_encoder_lr2
        stop_text_encoder_training train_text_encoder_frac=1 adam_weight_decay_text_encoder""",
    "nbtrain always trains the denoiser": "network_train_text_encoder_only train_transformer_frac=1",
    "an embedding is for the trigger, and trains for the whole run; see embedding_vectors": """train_text_encoder_ti
        train_text_encoder_ti_frac enable_t5_ti token_abstraction""",
    "the optimizer keeps its usual betas and epsilon": """adam_beta1=0.9 adam_beta2=0.999 adam_epsilon=1e-8
        prodigy_beta3 prodigy_decouple prodigy_use_bias_correction prodigy_safeguard_warmup""",
    "nbtrain has only the schedules of lr_schedule": """lr_scheduler_type lr_scheduler_args lr_decay_steps
        lr_scheduler_timescale lr_scheduler_min_lr_ratio""",
    "captions are read as they are, split at commas; see add_trigger": """caption_prefix caption_suffix
        weighted_captions caption_separator=,
        token_warmup_min=1 token_warmup_step caption_dropout_every_n_epochs""",
    "|||, ;;; and {a|b} always work in captions, and no other marks": """keep_tokens_separator=|||
        secondary_separator=;;;""",
    "previews show pairs that are held out; see held_out": "val_image_url validation_image",
    "photos are only ever mirrored; see flip": "color_aug",
    "all photos are trained on; see excluded": "max_train_samples validation_split validation_seed",
    "compile = true turns torch.compile on": "torch_compile dynamo_backend dynamo_mode=default",
    "merge it into the base model first": "base_weights base_weights_multiplier",
    "init_lora always decides the rank": "dim_from_weights",
}
SECRET = re.compile(r"(?i)(?:^|_)(?:token|api_?key|secret|password)$")
"""Matches the name of a setting or variable that holds a secret, such as "hub_token" or "WANDB_API_KEY"."""


def dropped_meanings(names_by_reason: dict[str, str]) -> dict[str, Meaning]:
    """Return the meaning of each dropped name. "name=value" gives a value at which it changes nothing."""
    table = {}
    for why, names in names_by_reason.items():
        for entry in names.split():
            name, _, value = entry.partition("=")
            idle = float(value) if value[:1].isdigit() else value
            table[name] = Meaning(Fate.DROPPED, why=why, idle=(idle,))
    return table


def _table() -> dict[str, Meaning]:
    table: dict[str, Meaning] = {}
    for fate, groups in ((Fate.RENAMED, _RENAMED), (Fate.TRANSLATED, _TRANSLATED), (Fate.PLANNED, _PLANNED)):
        for setting, names in groups.items():
            for name in names.split():
                table[name] = Meaning(fate, setting)
    return table | dropped_meanings(_DROPPED)


OTHER_NAMES = _table()

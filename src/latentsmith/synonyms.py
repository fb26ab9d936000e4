"""Other programs' words for our settings, so that an unknown flag, key or keyword can be answered with ours.

They are those of kohya's sd-scripts, musubi-tuner, ai-toolkit, diffusers and its scripts, A1111 and ComfyUI.
"""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches

# Our setting, with the form of its value where that differs from theirs. The first that a command has is offered.
SYNONYMS = {
    "model": "pretrained_model_name_or_path pretrained_model name_or_path model_name model_path model_id model_version "
    "base_model ckpt ckpt_name ckpt_path checkpoint sd_model dit unet unet_name",
    "vae": "ae vae_path vae_name pretrained_vae_model_name_or_path custom_vae_version",
    "text_encoder": "clip clip_l clip_g clip_name t5 t5xxl text_encoder1 text_encoder2 te_name_or_path",
    "release": "arch variant model_type",
    "models_dir": "ckpt_dir model_dir base_directory",
    "training_adapter": "assistant_lora_path assistant_lora base_weights",
    "config": "config_file config_path dataset_config job",
    "source": "train_data_dir instance_data_dir data_dir image_dir image_directory image_folder folder_path dataset "
    "dataset_name dataset_path data images input input_dir",
    "metadata_file": "in_json",
    "out": "o output output_dir output_name output_path output_file outdir out_dir save_path training_folder "
    "filename_prefix",
    "out RUN, the folder of the run to resume": "resume resume_from_checkpoint",
    "from_run": "from from_ fork branch continue_from",
    "store": "cache_dir cache_directory",
    "trigger": "trigger_word trigger_words trigger_phrase instance_prompt instance_token activation_tag token",
    "default_caption": "class_tokens caption",
    "caption_extension": "caption_ext caption_extention",
    "caption_dropout": "caption_dropout_rate proportion_empty_prompts",
    "caption_wildcards": "enable_wildcard",
    "shuffle_tags N": "shuffle_caption shuffle_captions shuffle_tokens",
    "keep_tags": "keep_tokens",
    "size WIDTHxHEIGHT": "w h width height resolution image_size latent_w latent_h",
    "resolution": "size image_size max_resolution res width height",
    "square": "center_crop square_crop",
    "flip": "flip_aug flip_x random_flip",
    "repeats": "num_repeats dataset_repeats",
    "masks": "mask mask_path mask_dir masked_loss conditioning_data_dir",
    "reference": "image input_image image_path control_image control_image_path ctrl_img",
    "init_image": "init_img img2img i2i",
    "strength": "denoising_strength denoise",
    "prompt_file": "from_file prompts_file prompt_list",
    "instruction": "prompt query question system_prompt",
    "max_tokens": "max_new_tokens max_length",
    "overwrite": "force replace recaption",
    "subject": "class class_word class_name class_token",
    "references": "control_path control_directory control_dir",
    "regularisation": "regularization reg reg_dir reg_data_dir class_data_dir",
    "preserve": "with_prior_preservation diff_output_preservation blank_prompt_preservation",
    "preserve_class": "diff_output_preservation_class",
    "preserve_weight": "diff_output_preservation_multiplier",
    "regularisation_caption": "class_prompt regularization_caption",
    "regularisation_weight": "prior_loss_weight reg_weight regularization_weight",
    "holdout N, a number of images": "validation_split",
    "batch_size": "train_batch_size batch bs vae_batch_size",
    "accumulate": "gradient_accumulation_steps gradient_accumulation grad_accum",
    "rank": "r network_dim network_rank dim lora_rank lora_dim lora_r linear",
    "alpha": "network_alpha lora_alpha linear_alpha",
    "convolutions": "locon",
    "conv_rank": "conv conv_dim",
    "adapter": "network_module network_type lora_type algo",
    "only_layers": "lora_layers target_modules only_if_contains include_patterns",
    "skip_layers": "ignore_if_contains exclude_patterns",
    "lora FILE:STRENGTH": "lora_scale lora_strength lora_weight lora_multiplier network_mul network_multiplier "
    "multiplier strength_model strength_clip adapter_weights",
    "lora": "loras lora_path lora_name lora_file lora_weights network_weights",
    "init_lora": "network_weights pretrained_lora_path lora lora_path lora_weights",
    "steps": "max_train_steps max_steps train_steps num_steps iterations num_inference_steps inference_steps "
    "infer_steps sampling_steps ddim_steps",
    "epochs": "max_train_epochs num_train_epochs num_epochs max_epochs epoch",
    "optimizer": "optimizer_type optimiser",
    "optimizer adamw8bit": "use_8bit_adam",
    "lr": "learning_rate unet_lr",
    "lr_schedule": "lr_scheduler scheduler",
    "lr_cycles": "lr_scheduler_num_cycles lr_num_cycles num_cycles",
    "text_encoder_lr RATE": "train_text_encoder learning_rate_te te_lr",
    "warmup": "lr_warmup_steps lr_warmup warmup_steps num_warmup_steps warmup_ratio",
    "weight_decay": "adam_weight_decay",
    "max_grad_norm": "clip_grad_norm gradient_clipping",
    "ema DECAY": "use_ema ema_decay",
    "timesteps": "timestep_sampling timestep_type weighting_scheme",
    "min_snr": "min_snr_gamma snr_gamma",
    "guidance": "cfg cfg_scale guidance_scale scale true_cfg_scale embedded_cfg_scale distilled_cfg_scale",
    "prompt": "p text positive positive_prompt prompts",
    "negative": "n neg negative_prompt neg_prompt",
    "sampler": "sampler_name sampler_index sampling_method sample_sampler scheduler",
    "spacing": "timestep_spacing",
    "clip_skip": "clip_stop_at_last_layers stop_at_clip_layer",
    "seed": "noise_seed training_seed random_seed generator seeds",
    "refiner": "refiner_checkpoint refiner_name_or_path",
    "refine_from": "refiner_switch_at refiner_start_at denoising_end high_noise_frac",
    "save_every": "save_every_n_steps checkpointing_steps save_steps",
    "save_every_epochs": "save_every_n_epochs",
    "keep_loras": "checkpoints_total_limit max_step_saves_to_keep save_last_n_epochs",
    "save_dtype": "save_precision",
    "validate_every": "validate_every_n_steps",
    "log_with": "report_to logging_dir log_dir use_wandb wandb tensorboard",
    "preview_every": "sample_every sample_every_n_steps validation_steps",
    "preview_every_epochs": "sample_every_n_epochs validation_epochs",
    "preview_prompt": "sample_prompts sample_prompt validation_prompt validation_prompts prompt prompts",
    "preview_reference": "validation_image ctrl_img",
    "preview_steps": "sample_steps",
    "preview_model": "turbo_dit",
    "dtype": "mixed_precision precision torch_dtype weight_dtype save_precision",
    "dtype float16": "fp16 half full_fp16 force_fp16",
    "dtype bfloat16": "bf16 full_bf16",
    "dtype float32": "fp32 no_half force_fp32",
    "device": "gpu gpu_ids device_id cuda_device cuda cpu use_cpu",
    "quantize fp8": "fp8 fp8_base fp8_base_unet fp8_scaled fp8_e4m3fn_unet",
    "quantize": "qtype quantization load_in_8bit load_in_4bit",
    "quantize_text": "quantize_te qtype_te fp8_t5 fp8_text_encoder",
    "bits": "quantize quantize_nbits nbits",
    "offload SHARE, from 0 to 1": "blocks_to_swap layer_offloading cpu_offload enable_model_cpu_offload",
    "memory GIGABYTES": "lowvram low_vram medvram vram max_memory",
    "vae_tile PIXELS": "vae_tiling enable_vae_tiling tiled_vae tile_size",
    "compile": "torch_compile",
    "workers": "num_workers max_data_loader_n_workers dataloader_num_workers",
    "to": "format target save_model_as",
    "attention": "attention_implementation attn_impl",
    "chunks": "chunk_unet",
}
# Options of other trainers that have no setting here.
WITHOUT_SETTING = {
    "It is not needed: training does that by default.": "cache_latents cache_latents_to_disk enable_bucket sdpa "
    "cache_text_encoder_outputs cache_text_encoder_outputs_to_disk cache_text_embeddings network_train_unet_only "
    "save_state",
    "It is not needed: attention is PyTorch's own.": "xformers mem_eff_attn enable_xformers_memory_efficient_attention",
}


def flag_of(setting: str) -> str:
    """Without its dashes. `from` cannot be a Python keyword argument."""
    return "from" if setting == "from_run" else setting.replace("_", "-")


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """The words of a command line that gives these settings."""
    words = []
    for name, given in settings.items():
        flag = flag_of(name)
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
    return words


def suggest_setting(word: str, known: Collection[str], as_flag: bool = False) -> str:
    """A sentence that offers our word for another program's, or for a misspelt one, or nothing."""
    word = re.sub(r"[-\s]", "_", word.strip("-").lower())
    for answer, words in WITHOUT_SETTING.items():
        if word in words.split() and "lr" in known:
            return f" {answer}"
    entries = {name: name for name in known}
    for entry, words in SYNONYMS.items():
        if entry.partition(" ")[0] in known:
            entries = dict.fromkeys(words.split(), entry) | entries
    # Their names share long beginnings, so a misspelling of one must be close: network_dropout is not network_dim.
    nearest = get_close_matches(word, entries, 1, cutoff=0.9) or get_close_matches(word, known, 1, cutoff=0.7)
    if not nearest:
        return ""
    name, space, form = entries[nearest[0]].partition(" ")
    if as_flag:
        return f" Did you mean --{flag_of(name)}{space}{form}?"
    return f" Did you mean {name!r}{form and f', as {form}'}?"

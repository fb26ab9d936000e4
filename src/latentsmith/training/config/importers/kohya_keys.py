"""The training arguments of sd-scripts, musubi-tuner and bmaltais's GUI that have no setting here.

Each has the value that asks for nothing: `off` or empty, `one`, another, or none at all if it is `always` listed.
"""

from latentsmith.training.config.importers.tables import Unsupported, always, off, one

# One of these marks a file as theirs, as do several of the next.
SIGNS = "pretrained_model_name_or_path dit network_module train_data_dir dataset_config lora_type"
HINTS = (
    "network_dim network_alpha network_args learning_rate unet_lr text_encoder_lr optimizer_type optimizer_args "
    "lr_scheduler lr_warmup_steps max_train_steps max_train_epochs train_batch_size gradient_accumulation_steps "
    "mixed_precision save_precision save_every_n_epochs save_every_n_steps output_dir output_name reg_data_dir"
)
# Settings of ours that their files have too.
SHARED = (
    "vae text_encoder seed resolution batch_size optimizer max_grad_norm gradient_checkpointing log_with compile "
    "clip_skip caption_extension caption_prefix caption_suffix keep_tokens_separator metadata_file datasets"
)
MUSUBI_SIGNS = "dit model_version"
# Only its scripts that train a whole model take these.
MUSUBI_FINE_TUNING = "full_bf16 fused_backward_pass mem_eff_save block_swap_optimizer_patch_params"
FLUX_SIGNS = "ae t5xxl clip_l flux1_checkbox"
# Keys that ask for what latentsmith does not train, by what they are for.
OTHER_GOALS = {
    "is for Stable Diffusion 2": "v2",
    "is for Stable Diffusion 3": "clip_g sd3_checkbox",
    "is for Lumina": "gemma2 lumina_checkbox",
    "is for Anima": "qwen3 anima_checkbox",
    "is for Hunyuan's models": "byt5 hunyuan_image_checkbox",
    "is for a video model": "task",
    "is for an inpainting model": "train_inpainting",
    "is for a ControlNet": "controlnet_model_name_or_path cond_emb_dim control_net_lr",
    "is for textual inversion": "token_string",
    "trains the text encoder alone": "network_train_text_encoder_only",
    "takes its images from Python code": "dataset_class",
}
# These ask for what is done anyway, or tune how the other program does it. None changes what is learned.
HARMLESS = (
    "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk sdpa "
    "save_state save_state_on_train_end sample_at_first dim_from_weights use_safetensors config_file "
    "max_data_loader_n_workers persistent_data_loader_workers vae_batch_size text_encoder_batch_size lowram highvram "
    "lowvram disable_mmap_load_safetensors disable_numpy_memmap mem_eff_save noise_offset_type console_log_simple"
)
# Keys that only tune a method, after the key that turns that method on.
TUNING = {
    "multires_noise_iterations": "multires_noise_discount",
    "ip_noise_gamma": "ip_noise_gamma_random_strength",
    "huggingface_repo_id": "huggingface_repo_type huggingface_path_in_repo huggingface_repo_visibility "
    "huggingface_token async_upload save_state_to_huggingface",
    "deepspeed": "zero_stage offload_optimizer_device offload_optimizer_nvme_path offload_param_device "
    "offload_param_nvme_path zero3_init_flag zero3_save_16bit_model fp16_master_weights_and_gradients",
    "validation_split": "validation_seed max_validation_steps",
    "token_warmup_step": "token_warmup_min",
    "show_timesteps": "show_timesteps_resolution",
}
ARGUMENTS: Unsupported = {
    "text encoders are trained only by an adapter, at text_encoder_lr": off(
        "train_text_encoder text_encoder_lr learning_rate_te learning_rate_te1 learning_rate_te2"
    ),
    "T5 is never trained": off("t5xxl_lr"),
    "a text encoder is trained for the whole run, or not at all": off(
        "stop_text_encoder_training stop_text_encoder_training_pct"
    ),
    "the noise is Gaussian, with noise_offset alone": off("multires_noise_iterations ip_noise_gamma"),
    "the model's own scheduler says how it is noised": off("zero_terminal_snr"),
    "training covers all timesteps": off("min_timestep preserve_distribution_shape num_timestep_buckets")
    | {"max_timestep": (0, 1000)},
    "the loss is the mean squared error, weighed only by min_snr_gamma and masks": off(
        "debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss"
    ),
    "the LoRA has no dropout": off("network_dropout"),
    "the LoRA's weights are not held to a norm": off("scale_weight_norms"),
    "every layer has one learning rate": off("block_lr"),
    "no other LoRA is merged for training; export the model with it merged, and train on that": off(
        "base_weights base_weights_multiplier"
    ),
    "a run resumes from its own checkpoints; to start from a LoRA of theirs, use --init-lora": off(
        "resume resume_from_huggingface initial_step skip_until_initial_step"
    )
    | {"initial_epoch": (0, 1)},
    "the model reads text as it was released": off("apply_t5_attn_mask no_token_padding")
    | {"t5xxl_max_token_length": 512},
    "what is trained is kept in float32": off("full_fp16 full_bf16"),
    "--dtype applies to every part": off("no_half_vae vae_dtype dit_dtype text_encoder_dtype"),
    "attention is PyTorch's own": off(
        "mem_eff_attn diffusers_xformers flash_attn flash3 sage_attn split_attn use_32bit_attention"
    )
    | {"xformers": (None, "sdpa", "none")},
    "the memory plan decides what is kept on the device; see --memory and --offload": off(
        "cpu_offload_checkpointing gradient_checkpointing_cpu_offload fused_backward_pass fused_optimizer_groups "
        "blockwise_fused_optimizers split_mode double_blocks_to_swap single_blocks_to_swap img_in_txt_in_offloading "
        "use_pinned_memory_for_block_swap block_swap_h2d_only block_swap_ring_size block_swap_optimizer_patch_params"
    ),
    "the preview model is read again for each round of previews": off("turbo_dit_cache"),
    "the model's own files give its sizes": off("dit_config"),
    "--vae-tile gives the size of the tiles, and an image that does not fit is decoded in them": off("vae_tiling"),
    "each block is compiled whole, for any size of image": off(
        "compile_fullgraph compile_cache_size_limit dynamo_fullgraph dynamo_dynamic dynamo_use_fullgraph "
        "dynamo_use_dynamic"
    )
    | dict.fromkeys(("compile_mode", "dynamo_mode"), "default")
    | {"compile_backend": "inductor", "dynamo_backend": ("no", "inductor"), "compile_dynamic": ("auto", True)},
    "CUDA's options are not set from a file": off("cuda_allow_tf32 cuda_cudnn_benchmark"),
    "start several processes with torchrun or accelerate, and choose with --parallel": off(
        "deepspeed ddp_timeout ddp_gradient_as_bucket_view ddp_static_graph multi_gpu extra_accelerate_launch_args "
        "main_process_port"
    )
    | one("num_processes num_machines"),
    "--device chooses the device": off("gpu_ids"),
    "the cache is checked by content, and tokenizers are kept with their model": off(
        "skip_cache_check skip_latents_validity_check tokenizer_cache_dir"
    ),
    "--validate-every counts steps": off("validate_every_n_epochs"),
    "the schedule is constant, linear or cosine, with restarts and no other options": off(
        "lr_scheduler_type lr_scheduler_args lr_decay_steps lr_scheduler_timescale lr_scheduler_min_lr_ratio"
    ),
    "only the latest checkpoints keep the optimizer's state": off("save_last_n_epochs_state save_last_n_steps_state"),
    "is not written into the weights; the run's config.toml records its settings": off(
        "training_comment metadata_title metadata_author metadata_description metadata_license metadata_tags "
        "metadata_usage_hint metadata_thumbnail metadata_merged_from metadata_trigger_phrase metadata_preprocessor "
        "metadata_is_negative_embedding metadata_reso metadata_arch"
    ),
    "the weights always say how they were trained": off("no_metadata"),
    "nothing is uploaded": off("huggingface_repo_id"),
    "the tracker's names and settings come from the run": off(
        "log_prefix log_tracker_name log_tracker_config wandb_run_name log_config"
    ),
    "use `wandb login`, or WANDB_API_KEY": off("wandb_api_key"),
    "there is one level of detail, on standard error": off("console_log_file") | {"console_log_level": "info"},
    "use `latentsmith check` to see what training would do": off("output_config show_timesteps"),
    "a command line is not read; give its options as keys or flags": off("additional_parameters"),
}
NETWORK: Unsupported = {
    "the LoRA has no dropout": off("dropout rank_dropout module_dropout rank_dropout_scale"),
    "linear layers have one rank, and convolutions another": off(
        "block_dims block_alphas conv_block_dims conv_block_alphas conv_dims conv_alphas network_reg_dims in_dims "
        "img_attn_dim txt_attn_dim img_mlp_dim txt_mlp_dim img_mod_dim txt_mod_dim single_dim single_mod_dim"
    ),
    "every layer has one learning rate": off(
        "down_lr_weight mid_lr_weight up_lr_weight block_lr_zero_threshold network_reg_lrs"
    )
    | dict.fromkeys(("loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio"), (None, 1)),
    "only LyCORIS's lora and locon become a DoRA": off("dora_wd"),
    "the adapter has no such variant": off(
        "use_tucker use_cp use_scalar train_norm rs_lora train_lora_ggpo ggpo_beta ggpo_sigma decompose_both "
        "unbalanced_factorization"
    ),
    "T5 is never trained": off("train_t5xxl"),
    "choose layers with --only-layers and --skip-layers, which take parts of names": off(
        "exclude_patterns include_patterns"
    ),
}
PREVIEW: Unsupported = {
    "previews use Euler steps, or LCM's": {"sample_sampler": ("euler", "k_euler")},
    "previews use the model's own schedule": always("flow_shift discrete_flow_shift"),
    "previews use no ControlNet": off("controlnet_image"),
    "is for other models": off("image_path end_image_path one_frame cfg_trunc_ratio renorm_cfg") | one("frame_count"),
}
# The GUI's JSON holds every widget. These are its own state, or belong to models and networks that are refused.
GUI_STATE = (
    "save_as_bool file_path model_list sdxl sdxl_checkbox num_cpu_threads_per_process unit constrain rescaled "
    "train_on_input enable_all_linear sdxl_cache_text_encoder_outputs flux1_cache_text_encoder_outputs "
    "flux1_cache_text_encoder_outputs_to_disk clip_g_dropout_rate save_clip save_t5xxl t5xxl_device t5xxl_dtype "
    "pos_emb_random_crop_rate weighting_scheme logit_mean logit_std mode_scale"
)
GUI_PREFIXES = ("sd3_", "hunyuan_", "anima_", "lumina_")
GUI_FLUX = (
    "ae clip_l t5xxl t5xxl_max_token_length apply_t5_attn_mask guidance_scale timestep_sampling discrete_flow_shift "
    "model_prediction_type model_type blocks_to_swap single_blocks_to_swap double_blocks_to_swap split_mode "
    "train_blocks train_double_block_indices train_single_block_indices fp8_base_unet cpu_offload_checkpointing"
)

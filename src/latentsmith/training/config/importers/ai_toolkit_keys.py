"""ai-toolkit's keys that have no setting here, by section and reason.

Each has the value that asks for nothing: `off` or empty, `one`, another, or none at all if it is `always` listed.
"""

from latentsmith.training.config.importers.tables import Unsupported, always, off, one

VIDEO = "is for video and audio models"

JOB: Unsupported = {"is not written into the weights; the run's config.toml records its settings": off("meta")}
PROCESS: Unsupported = {
    "is for ai-toolkit's web interface; see the run's report.html": off("sqlite_db_path"),
    "there is no profiler": off("performance_log_every torch_profiler"),
    "the first previews are like the others": off("first_sample"),
    "there is no such loss": off("guidance"),
}
LOGGING: Unsupported = {
    "every step is logged": one("log_every"),
    "is for ai-toolkit's web interface; see the run's report.html": off("use_ui_logger"),
    "there is one level of detail": off("verbose"),
    "the tracker's names come from the run": off("project_name run_name"),
}
SAVE: Unsupported = {"nothing is uploaded": off("push_to_hub hf_repo_id hf_private")}
NETWORK: Unsupported = {
    "the LoRA has no dropout": off("dropout rank_dropout module_dropout"),
    "the LoRA adapts the blocks' linear layers": off("all_layers full_if_contains parameter_threshold"),
    "linear layers have one rank, and convolutions another": off(
        "block_dims block_alphas conv_block_dims conv_block_alphas"
    ),
    "the LoRA stays on the device": off("layer_offloading"),
}
MODEL: Unsupported = {
    "no other LoRA is merged for training; export the model with it merged, and train on that": off(
        "lora_path accuracy_recovery_adapter"
    ),
    "previews use only the LoRA being trained": off("inference_lora_path unconditional_lora_path"),
    "the model's scheduler, or --model-yaml, says what it predicts": off("is_v_pred"),
    "the model's parts come from name_or_path, --vae and --text-encoder": off(
        "extras_name_or_path unet_path model_paths latent_space_version unet_sample_size"
    ),
    "the refiner is neither trained nor previewed": off("refiner_name_or_path") | always("refiner_start_at"),
    "the model reads text as it was released": off("attn_masking use_flux_cfg experimental_xl in_context")
    | {"use_text_encoder_1": True, "use_text_encoder_2": True},
    "--device and --dtype apply to every part": always("vae_device te_device vae_dtype te_dtype dtype"),
    "use quantize_te": {"text_encoder_bits": 16},
    "all the blocks' linear layers are quantized": off("quantize_kwargs"),
    "use several processes with --parallel fsdp": off("split_model_over_gpus")
    | always("split_model_other_module_param_count_scale"),
    "each block is compiled whole, for any size of image": always("compile_fullgraph cache_size_limit")
    | {"compile_mode": "default", "compile_dynamic": True},
    "layers are chosen only for a LoRA, in network.network_kwargs": off("only_if_contains ignore_if_contains"),
}
MODEL_OPTIONS: Unsupported = {
    "transparency is kept wherever the VAE has it": {"rgba": True},
    "the model's own files say whether it is distilled, and give its schedule": off("turbo"),
    "references are attended to as the model was released": off("kv_cache"),
    "the model reads text as it was released": always("max_text_length text_pad_multiple"),
    "references are sized as the model's own pipeline sizes them": always("control_image_max_pixels vlm_max_pixels"),
    "the model's own files give its sizes and its schedule": always(
        "mmdit_config schedule_mu schedule_y1 schedule_y2 schedule_min_res schedule_max_res"
    ),
    "attention is PyTorch's own": {"attention_backend": "native"},
}
TRAIN: Unsupported = {
    "only the denoiser and CLIP are trained": off("train_refiner train_turbo show_turbo_outputs")
    | always("refiner_lr embedding_lr adapter_lr"),
    "training covers all timesteps, by timestep_type": off("min_denoising_steps")
    | {"max_denoising_steps": (999, 1000), "num_train_timesteps": 1000, "content_or_style": "balanced"}
    | always("next_sample_timesteps"),
    "the noise is Gaussian, with noise_offset alone": off(
        "dynamic_noise_offset random_noise_multiplier random_noise_shift match_noise_norm "
        "do_signal_correction_noise do_batch_noise_correction do_signal_amplification force_consistent_noise "
        "blended_blur_noise"
    )
    | one("noise_multiplier target_noise_multiplier optimal_noise_pairing_samples"),
    "images and latents are not rescaled": off("standardize_images standardize_latents adaptive_scaling_factor")
    | one("img_multiplier latent_multiplier noisy_latent_multiplier"),
    "the loss is the mean squared error, weighed only by min_snr_gamma and masks": off(
        "snr_gamma learnable_snr_gos t0_loss_target t0_velocity_equiv_weight do_fft_loss do_fft_velocity_equiv_weight "
        "correct_pred_norm target_norm_std max_loss max_loss_debug do_prior_divergence do_blank_stabilization "
        "latent_feature_extractor_path diffusion_feature_extractor_path"
    )
    | {"loss_type": "mse", "loss_target": "noise", "pred_scaler": 1},
    "use diff_output_preservation to keep the model from forgetting": off("inverted_mask_prior"),
    "training makes one pass, with no classifier-free guidance": off(
        "do_cfg do_random_cfg do_guidance_loss do_differential_guidance negative_prompt unconditional_prompt"
    ),
    "use a dataset's caption_dropout_rate": off("prompt_dropout_prob"),
    "captions are used as they are": off(
        "prompt_saturation_chance short_and_long_captions short_and_long_captions_encoder_split"
    ),
    "attention is PyTorch's own": off("xformers") | {"attention_backend": "native", "sdp": (True, False)},
    "the captions are still used, from the store, and the text encoder is unloaded": off("unload_text_encoder"),
    "a run resumes from its own checkpoints": off("start_step"),
    "use gradient_accumulation": off("single_item_batching"),
    "use --holdout and --validate-every": off("validation_config"),
    "use `latentsmith export` to merge the LoRA": off("merge_network_on_save"),
    "there is no such training method": off(
        "weight_jitter free_u do_paramiter_swapping adapter_assist_name_or_path match_adapter_assist "
        "match_adapter_chance"
    ),
    VIDEO: one("switch_boundary_every audio_loss_multiplier"),
}
# Keys of `train` that only tune a method, after the key that turns that method on.
TUNING = {
    "inverted_mask_prior": "inverted_mask_prior_multiplier",
    "do_guidance_loss": "guidance_loss_target guidance_loss_schedule do_guidance_loss_cfg_zero",
    "do_differential_guidance": "differential_guidance_scale",
    "do_cfg": "max_cfg_scale cfg_rescale max_negative_prompts",
    "do_signal_correction_noise": "signal_correction_noise_scale",
    "do_batch_noise_correction": "batch_noise_correction_scale",
    "do_signal_amplification": "signal_amplification_strength",
    "do_paramiter_swapping": "paramiter_swapping_factor",
    "correct_pred_norm": "correct_pred_norm_multiplier",
    "target_norm_std": "target_norm_std_value",
    "merge_network_on_save": "merge_network_on_save_strength",
    "adapter_assist_name_or_path": "adapter_assist_type",
    "latent_feature_extractor_path": "latent_feature_loss_weight",
    "diffusion_feature_extractor_path": "diffusion_feature_extractor_weight",
}
EMA: Unsupported = {"the average does not act on the weights": off("use_feedback") | one("param_multiplier")}
SCHEDULE: Unsupported = {
    "the schedule runs from lr over all the steps": off("eta_min")
    | one("factor")
    | always("total_iters max_iterations t_max t_0 t_mult step_size gamma power num_cycles num_training_steps")
}
DATASET: Unsupported = {
    "latents are always cached, in the store": {"cache_latents_to_disk": True, "cache_latents": (True, False)},
    "latents are cached, so flip_x is the only augmentation": off(
        "flip_y random_crop random_scale augments augmentations shuffle_augmentations standardize_images poi"
    )
    | {"scale": 1, "replay_transforms": True},
    "buckets follow from the resolution alone": always("bucket_tolerance"),
    "captions are dropped whole, at caption_dropout_rate": off("token_dropout_rate"),
    "captions are used as they are": off("random_triggers use_short_captions") | one("random_triggers_max"),
    "the LoRA is trained at strength 1; loss_multiplier weighs a dataset": one("network_weight"),
    "masks come from mask_path, and white is trained on": off("alpha_mask invert_mask"),
    "references come from control_path, whole; none are generated": off(
        "controls control_from_same_folder inpaint_path"
    )
    | {"full_size_control_images": True, "num_controls_from_same_folder": 1},
    "transparent pixels become white, unless the VAE keeps them": {"control_transparent_color": [255, 255, 255]},
    "is set for the whole job, in train": off("diff_output_preservation diff_output_preservation_class"),
    "there is no such training method": off(
        "prior_reg unconditional_path extra_values "
        "clip_image_path clip_image_from_same_folder clip_image_augmentations clip_image_shuffle_augmentations"
    )
    | {"guidance_type": "targeted", "type": "image"},
    "reading and caching tune themselves": always("num_workers prefetch_factor cache_latents_num_workers")
    | off("fast_image_size cache_tensors_to_disk cache_clip_vision_to_disk load_image_when_caching_latents debug"),
    VIDEO: off("do_audio audio_normalize audio_preserve_pitch auto_frame_count"),
}
PREVIEW: Unsupported = {
    "previews use the LoRA at strength 1": one("network_multiplier"),
    "guidance is not rescaled": off("guidance_rescale do_cfg_norm"),
    "every text encoder reads the same prompt": off("p2 n2"),
    "previews use no adapter or refiner": off("extra_values ctrl_idx")
    | one("adapter_conditioning_scale")
    | always("refiner_start_at"),
    VIDEO: one("num_frames"),
}
SAMPLE: Unsupported = {
    "previews use Euler steps, or LCM's": {"sampler": ("flowmatch", "euler")},
    "previews begin with the run": off("sample_start_step"),
    "previews are PNG files": {"format": "png"},
}

"""A training step as diffusers' own scripts take it, with peft: the independent reference for ours."""

import statistics

import diffusers
import peft
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.training_utils import compute_snr

from support import stock


def adapt(pipeline, weights, rank=4, alpha=4):
    """Give the pipeline's denoiser these trainable weights, and return them."""
    network = stock.denoiser(pipeline)
    if any(".lora_" in key for key in weights):
        targets = "|".join({key.partition(".lora_")[0] for key in weights})
        network.add_adapter(peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets))
    assert not network.load_state_dict(weights, strict=False).unexpected_keys
    return {key: value for key, value in network.named_parameters() if value.requires_grad}


def losses(pipeline, batch, guidance=1.0, min_snr=None):
    """The squared error of each latent value, in BCHW."""
    if hasattr(pipeline, "unet"):
        return _unet_losses(pipeline, batch, guidance, min_snr)
    is_flux1 = isinstance(pipeline, diffusers.FluxPipeline)
    clean, hidden, network = batch.clean, batch.conditioning["hidden"], pipeline.transformer
    unshifted = torch.tensor([statistics.NormalDist().inv_cdf(q) for q in batch.quantile.tolist()]).sigmoid()
    sigma = pipeline.scheduler.time_shift(
        calculate_shift(clean[0, 0].numel() // (4 if is_flux1 else 1)), 1.0, unshifted
    )
    noisy = torch.lerp(clean, batch.noise, sigma.view(-1, 1, 1, 1))
    inputs = {"encoder_hidden_states": hidden, "timestep": sigma}
    inputs["guidance"] = torch.full_like(sigma, guidance) if network.config.guidance_embeds else None
    if is_flux1:
        height, width = clean.shape[2:]
        inputs["img_ids"] = pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32)
        inputs |= {"txt_ids": torch.zeros(hidden.shape[1], 3), "pooled_projections": batch.conditioning["pooled"]}
        tokens = network(pipeline._pack_latents(noisy, *clean.shape), **inputs).sample
        return (pipeline._unpack_latents(tokens, height * 8, width * 8, 8) - (batch.noise - clean)).square()
    references = [latents for name, latents in batch.conditioning.items() if name.startswith("reference")]
    ids = [pipeline._prepare_latent_ids(clean[:1])]
    ids += [pipeline._prepare_image_ids([each[:1] for each in references])] if references else []
    inputs |= {"img_ids": torch.cat(ids, 1), "txt_ids": pipeline._prepare_text_ids(hidden)}
    tokens = network(torch.cat([pipeline._pack_latents(each) for each in (noisy, *references)], 1), **inputs).sample
    return (tokens[:, : ids[0].shape[1]].transpose(1, 2).reshape(clean.shape) - (batch.noise - clean)).square()


def _unet_losses(pipeline, batch, guidance, min_snr):
    scheduler, times = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config), (batch.quantile * 1000).long()
    is_noise, extras = scheduler.config.prediction_type == "epsilon", {}
    target = batch.noise if is_noise else scheduler.get_velocity(batch.clean, batch.noise, times)
    if pipeline.unet.config.time_cond_proj_dim:
        extras["timestep_cond"] = pipeline.get_guidance_scale_embedding(torch.full((len(times),), guidance - 1), 256)
    if "pooled" in batch.conditioning:
        extras["added_cond_kwargs"] = {
            "text_embeds": batch.conditioning["pooled"],
            "time_ids": batch.conditioning["time_ids"],
        }
    noisy = scheduler.add_noise(batch.clean, batch.noise, times)
    errors = (pipeline.unet(noisy, times, batch.conditioning["hidden"], **extras).sample - target).square()
    snr = compute_snr(scheduler, times).view(-1, 1, 1, 1)
    return errors * snr.clamp(max=min_snr) / (snr if is_noise else snr + 1) if min_snr else errors


def assert_same_gradients(ours, weights, tolerance=1e-4):
    """Each tensor by itself, so that a wrong small one is not hidden by the large."""
    assert ours.keys() == weights.keys()
    floor = 1e-3 * max(value.grad.norm() for value in weights.values())
    assert (
        max((ours[key] - value.grad).norm() / (value.grad.norm() + floor) for key, value in weights.items()) < tolerance
    )

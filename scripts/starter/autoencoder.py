"""Train the starter's VAE, on scenes and on doodles, so that it also encodes subjects it has not seen."""

import random

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image

from latentsmith.demo import scenes

STEPS, BATCH, PEAK_LR, KL_WEIGHT = 6000, 8, 2e-3, 2e-4


def doodle(rng: random.Random, setting: str | None = None, time: str | None = None) -> Image.Image:
    """A backdrop under a pile of random shapes, from large to small."""
    image = scenes.backdrop(setting or rng.choice(list(scenes.SETTINGS)), time or rng.choice(list(scenes.TIMES)), rng)
    palette = [*scenes.COLOURS.values(), scenes.CREAM, scenes.INK, scenes.BROWN]
    for side in (0.6, 0.45, 0.3, 0.25, 0.15, 0.1, 0.08):
        left, top = (rng.uniform(0.15, 0.85 - side) * scenes.CANVAS for _ in range(2))
        pen = scenes.Pen(image, left, top, side * scenes.CANVAS)
        any_colour = (rng.randrange(256), rng.randrange(256), rng.randrange(256))
        colour = rng.choice(palette) if rng.random() < 0.8 else any_colour
        if rng.random() < 0.3:
            pen.polygon(colour, *(rng.random() for _ in range(6)))
        else:
            rng.choice([pen.oval, pen.box])(colour, 0, 0, rng.uniform(0.4, 1), rng.uniform(0.4, 1))
    return image.reduce(scenes.CANVAS // scenes.SIZE)


def scene(rng: random.Random) -> Image.Image:
    tables = (scenes.KNOWN_SUBJECTS, scenes.COLOURS, scenes.SETTINGS, scenes.TIMES)
    return scenes.draw(scenes.Scene(*(rng.choice(list(table)) for table in tables)), rng)


def pixels(images: list[Image.Image]) -> torch.Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def train_autoencoder(seed: int) -> AutoencoderKL:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    vae = AutoencoderKL(
        block_out_channels=(16, 32, 64),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=scenes.SIZE,
    )
    with torch.no_grad():
        vae.quant_conv.bias[4:] = -6  # Start with a narrow posterior, so that the decoder hears the encoder.
    optimizer = torch.optim.AdamW(vae.parameters(), PEAK_LR, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min((s + 1) / 100, 1, 1.5 * (1 - s / STEPS)))
    for step in range(STEPS):
        batch = pixels([doodle(rng) if index < 3 else scene(rng) for index in range(BATCH)])
        posterior = vae.encode(batch).latent_dist
        error = vae.decode(posterior.sample()).sample - batch
        edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        divergence = posterior.kl().mean() / posterior.mean[0].numel()
        (error.abs().mean() + 2 * error.square().mean() + edges / 2 + KL_WEIGHT * divergence).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 == 0:
            print(f"vae {step}: {10 * (4 / error.square().mean()).log10().item():.1f} dB", flush=True)
    with torch.no_grad():
        latents = vae.encode(pixels([scene(rng) for _ in range(256)])).latent_dist.sample()
    vae.register_to_config(scaling_factor=round(1 / latents.square().mean().sqrt().item(), 5))
    return vae

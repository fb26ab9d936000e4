"""From conditioning to latents, and from latents to images."""

from collections.abc import Callable, Iterator, Sequence

import torch
from PIL import Image
from torch import nn

from latentsmith.compute.attention import best_kernels
from latentsmith.compute.devices import Placement, dtype_name, is_out_of_memory, release_memory
from latentsmith.diffusion.schedule import denoise
from latentsmith.encoders.autoencoder import Autoencoder, VaeDecoder
from latentsmith.encoders.base import Conditioning, stack
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import check_stop, note, progress_bar
from latentsmith.families.base import Family
from latentsmith.files.text import well_formed
from latentsmith.sampling.images import to_image
from latentsmith.sampling.request import Request
from latentsmith.sampling.settings import GenerationSettings

FALLBACK_TILE = 512
LoadDecoder = Callable[[Autoencoder, Placement], VaeDecoder]


def encode_prompts(
    family: Family, request: Request, settings: GenerationSettings, encode: Callable[[str], Conditioning]
) -> tuple[Conditioning, Conditioning]:
    """The conditioning for the prompt and for the negative prompt, which is zeros if the model has no use for it."""
    positive = encode(well_formed(settings.prompt))
    if request.uses_negative and (settings.negative or not family.defaults.zero_negative):
        return positive, encode(well_formed(settings.negative))
    return positive, {name: torch.zeros_like(tensor) for name, tensor in positive.items()}


@torch.no_grad()
def generate(
    family: Family,
    denoiser: nn.Module,
    request: Request,
    prompt: Conditioning,
    negative: Conditioning,
    resume_from: tuple[torch.Tensor, torch.Generator] | None = None,
) -> Iterator[torch.Tensor]:
    """Yield the latents after each step. Both conditionings are of one caption, with no batch axis.

    `resume_from` gives the latents and the generator to start from, where another model took the first steps.
    """
    device = next(denoiser.parameters(), prompt["hidden"]).device  # An exported denoiser has no parameters.
    sides = [(negative, True), (prompt, False)] if request.uses_negative else [(prompt, False)]
    inputs = [
        text | family.settings_conditioning(request.size, request.guidance, is_negative) for text, is_negative in sides
    ]
    conditioning = stack([{name: tensor.to(device) for name, tensor in each.items()} for each in inputs])

    def predict(latents: torch.Tensor, time: float, **of_step: float) -> torch.Tensor:
        times = torch.full((len(inputs),), float(time), device=device)
        told = conditioning | {name: torch.full_like(times, value) for name, value in of_step.items()}
        with best_kernels(device):
            both: torch.Tensor = denoiser(latents.expand(len(inputs), -1, -1, -1), times, told)
        return both[:1] + request.guidance * (both[1:] - both[:1]) if request.uses_negative else both

    start, generator = resume_from or first_noise(request)
    yield from denoise(
        request.schedule, predict, start.to(device), lambda: family.step_noise(request.shape, generator).to(device)
    )


def last_latents(request: Request, steps: Iterator[torch.Tensor]) -> torch.Tensor:
    """Take all the steps of `generate`, reporting progress. The result is on the CPU."""
    with progress_bar("Sampling", len(request.schedule.steps)) as bar:
        for latents in steps:
            result = latents.cpu()  # This waits for the device, so that the bar tells the truth.
            bar.advance()
    return result


def first_noise(request: Request) -> tuple[torch.Tensor, torch.Generator]:
    generator = torch.Generator("cpu").manual_seed(request.seed)
    return torch.randn(request.shape, generator=generator), generator


@torch.no_grad()
def decode(
    vae: Autoencoder,
    placement: Placement,
    latents: Sequence[torch.Tensor],
    load: LoadDecoder = lambda vae, placement: vae.load_decoder(placement),
) -> list[Image.Image]:
    """Load the decoder, use it and let it go. An image that overflows it in 16 bits is decoded again in float32."""
    if not all(each.isfinite().all() for each in latents):
        advice = "Check its weights and LoRAs." if placement.dtype == torch.float32 else "Try --dtype float32."
        raise LatentsmithError(f"The model gave values that are not finite, in {dtype_name(placement.dtype)}. {advice}")
    images: dict[int, Image.Image] = {}
    for attempt in dict.fromkeys((placement, placement.in_float32())):
        images |= _decode_to_fit(vae, attempt, {n: each for n, each in enumerate(latents) if n not in images}, load)
        if len(images) == len(latents):
            return [images[number] for number in range(len(latents))]
    raise LatentsmithError(f"{vae.component} gives values that are not finite. Try another with --vae.")


def _decode_to_fit(
    vae: Autoencoder, placement: Placement, latents: dict[int, torch.Tensor], load: LoadDecoder
) -> dict[int, Image.Image]:
    """Those that come out finite."""
    try:
        decoder, images = load(vae, placement), {}
        for number, each in latents.items():
            check_stop()
            if (pixels := decoder(each)[0].float().cpu()).isfinite().all():
                images[number] = to_image(pixels)
        return images
    except RuntimeError as error:
        if vae.tile or not is_out_of_memory(error):
            raise
    note(f"The image does not fit in memory whole, so it is decoded in tiles of {FALLBACK_TILE} pixels.")
    release_memory()
    return _decode_to_fit(vae.tiled(FALLBACK_TILE), placement, latents, load)

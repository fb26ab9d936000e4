"""`sample`: each network does its part of every image in turn, so none is loaded twice or beside another."""

from dataclasses import replace
from functools import partial

from PIL import Image

from latentsmith.compute.devices import check_devices, explain_out_of_memory
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note, stage
from latentsmith.families.base import Family
from latentsmith.files.run_weights import run_of
from latentsmith.models.registry import open_model, open_named
from latentsmith.sampling import init_image
from latentsmith.sampling.comparison import choose_files, plan_shots
from latentsmith.sampling.contenders import Contender, choose_contenders
from latentsmith.sampling.denoising import Denoising, DenoisingPass, Given, LoraFiles
from latentsmith.sampling.generation import decode, first_noise
from latentsmith.sampling.images import check_output
from latentsmith.sampling.networks import Networks
from latentsmith.sampling.prompts import gather_prompts
from latentsmith.sampling.references import (
    References,
    read_image,
    was_trained_on_matched_sizes,
    was_trained_on_references,
)
from latentsmith.sampling.request import Request, announce_loras, check_seed, point_out_clip_skip, request_for
from latentsmith.sampling.results import write_results
from latentsmith.sampling.settings import SampleSettings


def sample_model(settings: SampleSettings) -> Image.Image:
    if not settings.is_comparison:
        check_output(settings.out)
    prompts = gather_prompts(settings)
    check_devices(settings.device)
    networks = Networks(family := open_named(settings), settings)
    try:
        return sample_with(networks, family, settings, prompts)
    finally:
        networks.release()


def sample_with(networks: Networks, model: Family, settings: SampleSettings, prompts: list[str]) -> Image.Image:
    """All that can be refused is, before any weights are loaded."""
    shots = plan_shots(settings, prompts, choose_contenders(model, settings))
    contenders = list(dict.fromkeys(shot.contender for shot in shots))
    family = contenders[0].family
    start = _read_start(family, settings)
    vae, references = family.autoencoder.tiled(settings.vae_tile), References.read(family, settings.reference)
    matches = {each: _matches_size(each, settings) for each in contenders}
    references = references if any(matches.values()) else references.padded()
    size = init_image.size_for(family, start) if start and settings.size is None else references.size
    asked = request_for(family, shots[0].settings, size, is_from_noise=not start)
    request = init_image.shortened(family, asked, settings.steps, settings.strength) if start else asked
    for shot in shots:
        check_seed(shot.settings.seed)
    files = choose_files(settings, len(shots), request.size)
    targets = {each: request.size if matches[each] else None for each in contenders}
    if not references.images:
        _point_out_edits(contenders)
    loras, passes = LoraFiles(contenders), _passes(family, request, settings)
    for each in dict.fromkeys(each.family for each in contenders):
        each.check_weights()
    _announce(contenders, len(shots))
    family.check_configs()
    family.text.point_out_cut("prompt", list(dict.fromkeys(shot.settings.prompt for shot in shots)))
    family.text.point_out_cut("negative prompt", [shots[0].settings.negative] * request.uses_negative)

    with explain_out_of_memory("sampling", "Try a smaller --size, or give --memory fewer gigabytes than are free."):
        load = partial(networks.vae_encoder, request.size, vae)
        encoded = {size: references.encode_with(load, networks.placement, size) for size in set(targets.values())}
        posterior = start and init_image.encode_image(start, request.size, networks.placement, load)
        begin = partial(init_image.noised, posterior) if posterior else first_noise
        states = {shot: begin(replace(request, seed=shot.settings.seed)) for shot in shots}
        shown = {size: references.shown(size) for size in encoded}
        given = {each: Given(encoded[size], shown[size]) for each, size in targets.items()}
        Denoising(networks, loras, given, states).run(passes)
        # One strength that is too high need not cost the others their images. If none is left, `decode` says why.
        sound = [shot for shot in shots if states[shot][0].isfinite().all()] or shots
        with stage("Decoding"):
            latents = [states[shot][0].to(networks.placement.device) for shot in sound]
            images = decode(vae, networks.placement, latents, partial(networks.vae_decoder, request.size))
    if references.box and settings.size is None and not start:
        images = [image.crop(references.box) for image in images]
    return write_results(settings, asked, shots, dict(zip(sound, images, strict=True)), files)


def _read_start(family: Family, settings: SampleSettings) -> Image.Image | None:
    if settings.init_image is not None:
        return read_image(settings.init_image, "init image", keeps_alpha=family.autoencoder.has_alpha)
    if "strength" in settings.model_fields_set:
        raise LatentsmithError(
            "--strength says how far to change --init-image, which is not given. A LoRA's is --lora-strength."
        )
    return None


def _matches_size(contender: Contender, settings: SampleSettings) -> bool:
    if settings.match_target_size is not None:
        return settings.match_target_size
    if contender.family.scales_references:  # Otherwise they and the image all have the model's own area.
        return settings.size is not None or settings.init_image is not None
    return any(map(was_trained_on_matched_sizes, filter(None, map(run_of, contender.sources))))


def _point_out_edits(contenders: list[Contender]) -> None:
    runs = {run.path: run for each in contenders for run in filter(None, map(run_of, each.sources))}
    if edit := next(filter(was_trained_on_references, runs.values()), None):
        note(f"{edit.path} was trained to work from reference images, and is given none. Add --reference IMAGE.")


def _announce(contenders: list[Contender], images: int) -> None:
    if not contenders[1:]:
        announce_loras(contenders[0].family, contenders[0].loras)
        return
    files = dict.fromkeys(file for each in contenders for file, _ in each.loras)
    note(f"Sampling {images} images, with {some(dict.fromkeys(each.label for each in contenders))}.")
    for file in files:
        point_out_clip_skip(contenders[0].family, file)


def _passes(family: Family, request: Request, settings: SampleSettings) -> list[DenoisingPass]:
    """One model takes every step, or a refiner takes the least noisy ones, as diffusers' `denoising_end` has it."""
    refiner, share = settings.refiner, settings.refine_from
    if refiner is None:
        if share != SampleSettings.model_fields["refine_from"].default:
            raise LatentsmithError("--refine-from says when a refiner takes over. Add --refiner, or leave it out.")
        return [DenoisingPass(request)]
    length = family.stated.get("max_token_length")
    second = open_model(refiner, clip_skip=settings.clip_skip, max_token_length=length, models_dir=settings.models_dir)
    if second.name != family.name or second.model_files.loras:
        raise LatentsmithError(f"The refiner must be a whole model of the family {family.name}, and {refiner} is not.")
    head, tail = request.schedule.split(family.process.time_after(share))
    if not (head.steps and tail.steps):
        raise LatentsmithError(f"Handing over at {share} leaves a model no steps. Change --refine-from or --steps.")
    second.text.check_weights()
    second.check_denoiser()
    return [
        DenoisingPass(replace(request, schedule=head)),
        DenoisingPass(replace(request, schedule=tail), Contender(second, [])),
    ]

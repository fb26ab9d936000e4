"""Putting a model together from a folder or a single file, `--vae`, `--text-encoder`, and the Hub for the rest."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from latentsmith.checkpoints import ldm
from latentsmith.checkpoints.detection import ADAPTER, DetectedNetwork, SingleFileCheckpoint, open_checkpoint
from latentsmith.checkpoints.original_config import Original, find_original
from latentsmith.checkpoints.text_encoders import ENCODERS, MODEL_TYPES
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.families.base import Family, Release, has_part
from latentsmith.models import releases
from latentsmith.models.comfy_folder import ComfyFolder
from latentsmith.weights.component import PROCESSOR, Component, tokenizer_folder
from latentsmith.weights.ggml_names import ARCHITECTURE
from latentsmith.weights.loader import check_weights, stock_meta_model
from latentsmith.weights.locator import ModelFiles, ModelLocation
from latentsmith.weights.modular import INDEX, as_pipeline, is_pipeline_folder
from latentsmith.weights.repository import Folder, Repository
from latentsmith.weights.single_file import Config, Documents, FallbackRepo, FilePart, SingleFile

SCHEDULER = "scheduler/scheduler_config.json"
LONE_DENOISER = "transformer"
ENCODER_FOLDERS = ("text_encoder", "text_encoder_2")
# A VAE's file has none of these.
LATENT_SETTINGS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std", "batch_norm_eps", "sample_size")
TOKENIZER_ADVICE = (
    "give --text-encoder as a folder with its tokenizer. ComfyUI's files have none that can be used, and a tokenizer "
    "is a few megabytes, downloaded once"
)
VAE_ADVICE = "give one with --vae"
Slots = dict[str, str]  # The class of each text encoder of a pipeline, by its folder.
Parts = dict[str, Component]


class ModelLoader:
    """Finds each part of the model that was named. `connect` opens a model on the Hub."""

    def __init__(
        self, found: ModelLocation, families: Sequence[type[Family]], connect: Callable[[str], Repository]
    ) -> None:
        self._found, self._families, self._connect = found, families, connect
        self._denoisers = tuple(dict.fromkeys(filter(None, (family.state_dict_adapter for family in families))))
        self._vaes = tuple(dict.fromkeys(family.vae_adapter for family in families))
        given = [found.repository, *([found.vae] if found.vae else []), *found.text_encoders]
        self._pipelines = [home.repository for each in given if (home := _home(each))]
        self._note: Callable[[str], None] = note
        self._sizes: dict[str, tuple[Config, bool]] = {}  # Of a single file's parts, and whether they are sure.

    def folder(self) -> ModelFiles:
        repository = self._found.repository
        if self._found.model_yaml:
            raise LatentsmithError(f"--model-yaml is for single-file checkpoints. {repository.name} has its configs.")
        if self._found.release:
            note(f"{repository.name} has its own configs, so --release is not used.")
        parts = self._given_encoders(_slots(index := repository.read_json(INDEX)))
        for folder, part in parts.items():
            tokenizer = part.tokenizer or Component(repository, tokenizer_folder(folder, index))
            parts[folder] = replace(part, tokenizer=tokenizer)
        if self._found.vae:
            own = Component(repository, "vae").config if "vae/config.json" in repository.files else {}
            parts["vae"] = self._given_vae(self._found.vae, _latent_settings(own))
        return ModelFiles(repository, self._found.named, parts, self._found.loras)

    def lone_denoiser(self) -> tuple[type[Family], ModelFiles]:
        """A folder that has only `transformer/`, as ai-toolkit saves one. The rest is found as for a single file."""
        found, denoiser = self._found, Component(self._found.repository, LONE_DENOISER)
        network: Any = stock_meta_model(denoiser.config, denoiser)
        config = dict(network.config) | denoiser.config  # With its class's defaults.
        like = releases.candidates(self._families, config)
        like = [each for each in like if each.family.recognises({**each.release.parts, LONE_DENOISER: config})]
        if found.model_yaml or not like:
            raise found.repository.missing(INDEX)
        family, release = chosen = releases.choose(found.repository.name, like, found.release)
        if not found.release:
            releases.note_twins(found.repository.name, chosen)
        hub = family.aliases[release.alias]
        configs = {INDEX: release.pipeline, SCHEDULER: release.scheduler}
        own = Documents(found.repository.name, {name: json.dumps(each).encode() for name, each in configs.items()})
        vae = self._given_vae(found.vae, release.vae) if found.vae else self._fallback(hub, "vae", VAE_ADVICE)
        parts = {LONE_DENOISER: denoiser, "vae": vae} | self._encoders({}, own, release.pipeline, hub)
        return family, ModelFiles(own, found.named, parts, found.loras)

    def single_file(self, file: SingleFile) -> tuple[type[Family], ModelFiles]:
        if (checkpoint := self._open(file)).unsupported:
            raise LatentsmithError(checkpoint.unsupported)
        if len(denoisers := checkpoint.of(*self._denoisers)) != 1:
            raise LatentsmithError(
                f"{file.name} holds {_listed(checkpoint)}, and a model needs one denoiser. "
                "A VAE goes after --vae, and a text encoder after --text-encoder."
            )
        like = self._candidates(denoisers[0], checkpoint)
        family, release = chosen = releases.choose(file.name, like, self._found.release)
        _check_inputs(denoisers[0])
        hub = family.aliases[release.alias]
        self._pipelines = self._pipelines or [FallbackRepo(hub, self._connect)]
        source = self._configs_of(denoisers[0], family.denoiser_folder, checkpoint)
        assumed = {key: value for key, value in release.denoiser.items() if key == "sample_size"}
        denoiser = self._part(denoisers[0], family.denoiser_folder, source, assumed)
        original = self._original(file, denoiser.config, family)
        index = source.read_json(INDEX) if source else release.pipeline
        scheduler = source.read_json(SCHEDULER) if source and SCHEDULER in source.files else release.scheduler
        if self._found.release:
            index, scheduler = releases.as_released(chosen, index, scheduler)
        elif not source:
            releases.note_twins(file.name, chosen)
        scheduler = scheduler | _marked(checkpoint)

        parts: dict[str, Component] = {denoiser.folder: replace(denoiser, overrides=original.unet)}
        parts |= self._encoders(self._used_encoders(checkpoint, index), checkpoint.documents, index, hub)
        if self._found.vae:
            parts["vae"] = self._given_vae(self._found.vae, release.vae)
        elif held := checkpoint.of(family.vae_adapter):
            parts["vae"] = self._held(held[0], "vae", checkpoint, release.vae)
        else:
            _check_channels(denoiser, release)
            parts["vae"] = self._fallback(hub, "vae", VAE_ADVICE)
        parts["vae"] = replace(parts["vae"], overrides=original.vae)
        _note_unread(file, checkpoint.unread)
        for folder, sizes in release.parts.items():
            self._sizes[folder] = sizes | (release.vae if folder == "vae" else {}), denoisers[0].described().is_released

        contents = {name: checkpoint.documents.read_bytes(name) for name in checkpoint.documents.files}
        contents |= {INDEX: json.dumps(index).encode(), SCHEDULER: json.dumps(scheduler | original.scheduler).encode()}
        return family, ModelFiles(Documents(file.name, contents), self._found.named, parts, self._found.loras)

    def completed(self, family: Family, comfy: ComfyFolder, with_vae: bool) -> ModelFiles:
        """With ComfyUI's files for the parts that would be downloaded, as if the flags had named them."""
        files = family.model_files
        # The parts of any other model on the Hub may have been trained with it.
        is_released = any(family.aliases[each.alias] == files.repository.name for each in family.releases)
        parts: list[tuple[Component, Callable[[str], bool]]] = [(files.vae, bool)] if with_vae else []
        parts += [(each.files, each.reads) for each in family.text.encoders]
        for part, reads in parts:
            is_own = is_released and part.folder not in files.parts
            if files.is_from_fallback(part.folder) or (is_own and (comfy.only or _is_elsewhere(part, reads))):
                sizes, is_exact = self._sizes.get(part.folder) or (part.config, True)
                check = partial(self._check_found, type(family), files, part.folder)
                if file := comfy.choose(part.folder, sizes, is_exact, check, self._vaes):
                    files = self._with_found(files, part.folder, file)
        return files

    def _with_found(self, files: ModelFiles, folder: str, file: SingleFile) -> ModelFiles:
        lacking, named = files.component(folder), dict(files.named)
        if folder == "vae":
            latents = _latent_settings(self._sizes["vae"][0] if self._sizes else lacking.config)
            part, named["vae"] = replace(self._given_vae(file, latents), overrides=lacking.overrides), file.name
        else:
            index = files.repository.read_json(INDEX)
            part = self._given_encoders({folder: _slots(index)[folder]}, [file])[folder]
            own = lacking.tokenizer or Component(files.repository, tokenizer_folder(folder, index))
            part = replace(part, tokenizer=part.tokenizer or own)
            named["text_encoder"] = [*(named["text_encoder"] or ()), file.name]
        return replace(files, named=named, parts=files.parts | {folder: part})

    def _check_found(self, kind: type[Family], files: ModelFiles, folder: str, file: SingleFile) -> None:
        """Refuse a file that the denoiser cannot take, or that lacks a tensor that is read."""
        trial = copy(self)
        trial._note = lambda _: None  # Only the file that is chosen is spoken of.
        family = kind(trial._with_found(files, folder, file))
        if folder == "vae":
            family.autoencoder.check_weights()
        for encoder in (each for each in family.text.encoders if each.files.folder == folder):
            check_weights(encoder.files, encoder.meta_model, encoder.rename)

    def _fallback(self, hub: str, folder: str, advice: str) -> Component:
        return Component(
            FallbackRepo(hub, self._connect, f"{self._found.repository.name} has no {folder}", advice), folder
        )

    def _open(self, file: SingleFile) -> SingleFileCheckpoint:
        return open_checkpoint(file, (*self._denoisers, *self._vaes, *ENCODERS))

    def _candidates(self, denoiser: DetectedNetwork, checkpoint: SingleFileCheckpoint) -> list[releases.FamilyRelease]:
        """The released models that it may be. Those that have as many encoders as the file come first."""
        config, encoders = denoiser.described().config, len(checkpoint.of(*ENCODERS))
        kinds = releases.candidates([e for e in self._families if e.state_dict_adapter == denoiser.adapter], config)
        is_sd2 = config.get("use_linear_projection") and not config.get("addition_embed_type")
        if not kinds or (is_sd2 and INDEX not in checkpoint.documents.files):
            kind = "is Stable Diffusion 2" if is_sd2 else "has a UNet with inputs of several families"
            raise LatentsmithError(
                f"{denoiser.file.name} {kind}, which is not read from a single file. Give its diffusers folder."
            )
        return sorted(kinds, key=lambda kind: len(_slots(kind.release.pipeline)) != encoders)

    def _original(self, file: SingleFile, denoiser: Config, family: type[Family]) -> Original:
        if family.state_dict_adapter == ldm.UNET:
            return find_original(file.path, self._found.model_yaml, denoiser)
        if self._found.model_yaml:
            raise LatentsmithError(f"--model-yaml describes a UNet, and {file.name} is {family.name}. Leave it out.")
        return Original({}, {}, {})

    def _part(
        self, network: DetectedNetwork, folder: str, source: Repository | None, assumed: Config | None = None
    ) -> FilePart:
        """With the config that `source` has for it, or else as its shapes say, with the `assumed` settings."""
        if source:
            return network.part(folder, Component(source, folder).config)
        config, is_released = network.described()
        if not is_released:
            self._note(
                f"The size of {network} was never released, so settings that no shape shows, such as its heads, are "
                "assumed. A diffusers folder of that size after --vae or --text-encoder settles them."
            )
        return network.part(folder, config | (assumed or {}))

    def _configs_of(self, network: DetectedNetwork, folder: str, checkpoint: SingleFileCheckpoint) -> Repository | None:
        """The file's own header. Or, at a size that was never released, a pipeline at hand that has such a network."""
        if f"{folder}/config.json" in checkpoint.documents.files:
            return checkpoint.documents
        for pipeline in () if network.described().is_released else self._pipelines:
            with suppress(LatentsmithError):
                if network.fits(Component(pipeline, folder).config):
                    return pipeline
        return None

    def _held(
        self, network: DetectedNetwork, folder: str, checkpoint: SingleFileCheckpoint, assumed: Config | None = None
    ) -> FilePart:
        return self._part(network, folder, self._configs_of(network, folder, checkpoint), assumed)

    def _given_vae(self, repository: Repository, assumed: Config) -> Component:
        if not isinstance(repository, SingleFile):
            return Component(repository, "vae", "vae" if "vae/config.json" in repository.files else "")
        checkpoint = self._open(repository)
        if not (networks := checkpoint.of(*self._vaes)):
            raise LatentsmithError(f"--vae takes a VAE, and {repository.name} holds {_listed(checkpoint)}.")
        return self._held(networks[0], "vae", checkpoint, assumed)

    def _used_encoders(self, checkpoint: SingleFileCheckpoint, index: Config) -> Parts:
        parts = self._held_encoders(checkpoint, _slots(index))
        taken = {part.prefix for part in parts.values() if isinstance(part, FilePart)}
        for network in checkpoint.of(*ENCODERS):
            if network.prefix not in taken:
                note(f"This model has no use for {network}, under {network.prefix!r}, so that is passed over.")
        return parts

    def _encoders(self, held: Parts, documents: Repository, index: Config, hub: str) -> Parts:
        """From the flags, else from the file, else from the Hub. Each has its own tokenizer, or else the model's."""
        parts = held | self._given_encoders(slots := _slots(index))
        for folder, kind in slots.items():
            part = parts.get(folder) or self._fallback(hub, folder, f"give a {kind} with --text-encoder")
            fallback = self._fallback(hub, tokenizer_folder(folder, index), TOKENIZER_ADVICE)
            tokenizer = _tokenizer_in(documents, folder) or fallback
            parts[folder] = replace(part, tokenizer=part.tokenizer or tokenizer)
        return parts

    def _held_encoders(self, checkpoint: SingleFileCheckpoint, slots: Slots) -> dict[str, Component]:
        """Those that have a place. Merging can leave another family's, so the set that is of the right size leads."""
        networks, parts = checkpoint.of(*ENCODERS), dict[str, Component]()
        sets = Counter(network.prefix.partition(".")[0] for network in networks)
        for network in sorted(networks, key=lambda each: sets[each.prefix.partition(".")[0]] != len(slots)):
            if len(parts) < len(slots) and (folder := _free_slot(network.described().config, slots, parts)):
                part = self._held(network, folder, checkpoint)
                if doubt := _other_rotary_base(part, checkpoint):
                    self._note(doubt)
                parts[folder] = replace(part, tokenizer=_tokenizer_in(checkpoint.documents, folder))
        return parts

    def _given_encoders(self, slots: Slots, given: Sequence[Repository] = ()) -> dict[str, Component]:
        parts: dict[str, Component] = {}
        for repository in given or self._found.text_encoders:
            free = {folder: kind for folder, kind in slots.items() if folder not in parts}
            if isinstance(repository, SingleFile):
                checkpoint = self._open(repository)
                if not (networks := checkpoint.of(*ENCODERS)):
                    raise LatentsmithError(
                        f"--text-encoder takes a text encoder, and {repository.name} holds {_listed(checkpoint)}."
                    )
                if not (found := self._held_encoders(checkpoint, free)):
                    raise _no_place(networks[0].described().config, str(networks[0]), free)
            else:
                found = _folder_encoders(repository, free)
            home = _home(repository)
            beside = _tokenizer_in(home.repository, home.folder) if home and home.folder else None
            parts |= {folder: replace(part, tokenizer=part.tokenizer or beside) for folder, part in found.items()}
        return parts


def _slots(index: Config) -> Slots:
    return {folder: str(index[folder][-1]) for folder in ENCODER_FOLDERS if has_part(index, folder)}


def _free_slot(config: Config, slots: Slots, taken: dict[str, Component]) -> str | None:
    """The folder that this encoder takes the place of. SDXL's two CLIPs are told apart by the projection."""
    free = [f for f, kind in slots.items() if f not in taken and MODEL_TYPES.get(kind) == config.get("model_type")]
    return next((folder for folder in free if [slots[folder]] == config.get("architectures")), next(iter(free), None))


def _no_place(config: Config, whose: str, free: Slots) -> LatentsmithError:
    return LatentsmithError(
        f"This model has no place for {whose}, which is of type {config.get('model_type')}. "
        f"It takes {' and '.join(free.values()) or 'no more'}."
    )


def _folder_encoders(repository: Repository, slots: Slots) -> dict[str, Component]:
    """The encoder that a folder is, or those of a whole pipeline that this model has a place for."""
    if INDEX not in repository.files:
        if not (folder := _free_slot(config := Component(repository, "").config, slots, {})):
            raise _no_place(config, repository.name, slots)
        return {folder: Component(repository, folder, "", _tokenizer_in(repository, ""))}
    theirs = _slots(repository.read_json(INDEX))
    if not (shared := [folder for folder, kind in slots.items() if _is_same_model(theirs.get(folder, ""), kind)]):
        raise LatentsmithError(f"{repository.name} has no text encoder for this model: {', '.join(slots.values())}.")
    return {folder: Component(repository, folder, None, _tokenizer_in(repository, folder)) for folder in shared}


def _is_same_model(first: str, second: str) -> bool:
    """Of two classes. Pipelines load one language model with its head, or without."""
    return MODEL_TYPES.get(first, first) == MODEL_TYPES.get(second, second)


def _tokenizer_in(repository: Repository, encoder_folder: str) -> Component | None:
    places = (Component(repository, folder) for folder in (tokenizer_folder(encoder_folder), PROCESSOR))
    return next((each for each in places if each.has_vocabulary), None)


def _home(repository: Repository) -> Component | None:
    """The pipeline that this is, or is a folder of, or is a file in a folder of."""
    if INDEX in repository.files:
        return Component(repository, "")
    path = Path(repository.name).parent if isinstance(repository, SingleFile) else Path(repository.name)
    is_inside = path.is_absolute() and is_pipeline_folder(path.parent)
    return Component(as_pipeline(Folder(path.parent)), path.name) if is_inside else None


def _marked(checkpoint: SingleFileCheckpoint) -> Config:
    """What the file itself says of its noise schedule, by ComfyUI's markers or Stability's model specification."""
    said = [checkpoint.metadata.get(f"modelspec.{key}") for key in ("prediction_type", "predict_key")]
    is_v = "v_pred" in checkpoint.markers or not {"v", "v_prediction"}.isdisjoint(said)
    marked: Config = {"prediction_type": "v_prediction"} if is_v else {}
    if "ztsnr" in checkpoint.markers:
        marked |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return marked


def _check_inputs(denoiser: DetectedNetwork) -> None:
    config = denoiser.described().config
    if (taken := config["in_channels"]) != (given := config.get("out_channels") or taken):
        raise LatentsmithError(
            f"{denoiser.file.name} takes {taken} latent channels and predicts {given}, so it is made for inpainting or "
            "for a control image, as Fill, Canny and Depth are. latentsmith does not support those. "
            "Use a text-to-image model."
        )


def _note_unread(file: SingleFile, keys: Sequence[str]) -> None:
    adapters = [key for key in keys if re.search(ADAPTER, key)]
    if adapters:
        note(f"{file.name} also holds a LoRA that was never merged, which is not applied: {some(adapters, 2)}.")
    if others := [key for key in keys if not re.search(ADAPTER, key)]:
        note(f"{file.name} holds tensors that the model does not use, which are passed over: {some(others, 3)}.")


def _other_rotary_base(encoder: FilePart, checkpoint: SingleFileCheckpoint) -> str | None:
    """A GGUF file states it, and so shows some later models that have the shapes of the one that is wanted."""
    said = checkpoint.metadata.get(f"{checkpoint.metadata.get(ARCHITECTURE)}.rope.freq_base")
    used = encoder.config.get("text_config", encoder.config).get("rope_theta")
    if said and used and said != str(float(used)):
        return f"The rope_theta of {encoder} is {said}, so it is not the released one. It is run with {used}."
    return None


def _latent_settings(vae: Config) -> Config:
    return {key: vae[key] for key in LATENT_SETTINGS if key in vae and (vae[key] or not key.startswith("latents_"))}


def _is_elsewhere(part: Component, reads: Callable[[str], bool]) -> bool:
    try:
        return bool(part.downloads(reads))
    except LatentsmithError:  # Offline, what was never downloaded is missing.
        return True


def _check_channels(denoiser: Component, release: Release) -> None:
    """For a VAE from the Hub, which is not asked for yet. Any other is checked by the family."""
    if (channels := denoiser.config["in_channels"]) != release.denoiser["in_channels"]:
        raise LatentsmithError(
            f"{release.alias} takes {release.denoiser['in_channels']} input channels, but {denoiser} takes {channels}. "
            "Use a text-to-image model, with a VAE made for it."
        )


def _listed(checkpoint: SingleFileCheckpoint) -> str:
    return " and ".join(f"a {network.adapter.kind}" for network in checkpoint.networks)

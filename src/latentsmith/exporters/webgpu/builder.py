"""Which stages an export has, and the manifest's fields. It holds one network at a time."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from latentsmith.compute.devices import Placement, release_memory
from latentsmith.encoders.specs import TextEncoderSpec
from latentsmith.events import jobs
from latentsmith.exporters.common import capture
from latentsmith.exporters.common.capture import Stage, Tensors
from latentsmith.exporters.webgpu import lengths, sampler
from latentsmith.exporters.webgpu.calibration import joined
from latentsmith.exporters.webgpu.manifest import PROGRAMS, WEIGHTS
from latentsmith.exporters.webgpu.networks import CompiledStage, NetworkWriter
from latentsmith.exporters.webgpu.packing import write_shaders, write_site
from latentsmith.exporters.webgpu.pairs import guided
from latentsmith.exporters.webgpu.quantization import Quantizer
from latentsmith.exporters.webgpu.references import ReferencePlan
from latentsmith.exporters.webgpu.shards import write_shards
from latentsmith.exporters.webgpu.tokenizers import describe_tokenizer
from latentsmith.families.base import Family

Size = tuple[int, int]
NOISE_SEED, NOISE_COUNT = 2**40 + 7, 40  # Of the noise that is checked: a seed over 32 bits, and a partial block.


@dataclass
class SiteBuilder:
    """Writes the files of a WebGPU export. `device` computes the results that the browser is checked against."""

    folder: Path
    family: Family
    sizes: Sequence[Size]
    quantizer: Quantizer
    device: torch.device
    references: ReferencePlan = field(default_factory=ReferencePlan)

    @cached_property
    def writer(self) -> NetworkWriter:
        return NetworkWriter(self.folder, self.device, self.quantizer)

    def build(self) -> dict[str, Any]:
        """Gives the manifest's fields."""
        write_site(self.folder)
        (self.folder / PROGRAMS).mkdir()
        spec = self.family.defaults
        encoders, negatives = zip(*map(self._text_encoder, self.family.text.encoders), strict=True)
        denoisers = self._denoiser(joined([each.outputs for each in encoders], -1), joined(negatives, -1))
        decoders = self._decoder()
        stages = {"sampler": self._sampler(decoders[self.sizes[0]]), "decoder": decoders}
        stages["imageEncoder"] = self._image_encoder(decoders)
        write_shaders(self.folder, self.writer.shaders)
        noise = torch.randn(NOISE_COUNT, generator=torch.Generator().manual_seed(NOISE_SEED))
        steps = min(spec.steps, sampler.MAX_STEPS)
        return {
            "bits": self.quantizer.depths.bits,
            "defaults": {"steps": steps, "guidance": spec.guidance, "sampler": spec.sampler},
            "guided": spec.guided,
            "zeroNegative": spec.zero_negative,
            "isEdit": self.references.is_edit,
            "columns": sampler.COLUMNS,
            "shortening": sampler.write_shortening(self.folder / WEIGHTS, self.family),
            "noise": {"seed": NOISE_SEED, "values": noise.tolist()},
            "networks": self.writer.networks,
            "encoders": [each.entry for each in encoders],
            "sizes": [
                self._size(size) | denoisers[size] | {key: each[size].entry for key, each in stages.items()}
                for size in self.sizes
            ],
        }

    @jobs.stage("Exporting a text encoder")
    def _text_encoder(self, spec: TextEncoderSpec) -> tuple[CompiledStage, Tensors]:
        """And what it gives for the empty prompt, if the model is guided against a negative one."""
        encoder, name = self.writer.load(partial(lengths.load_encoder, spec), spec.empty()), spec.files.folder
        tokenizer = write_shards(self.folder / WEIGHTS, json.dumps(describe_tokenizer(encoder)).encode())
        written = self.writer.write({name: capture.text_stage(name, encoder)})[name]
        is_guided = self.family.defaults.guided == "against negative"
        negative = capture.text_stage(name, encoder, "").run() if is_guided else {}
        return written._replace(entry=written.entry | {"tokenizer": tokenizer}), negative

    @jobs.stage("Exporting the denoiser")
    def _denoiser(self, text: Tensors, negative: Tensors) -> dict[Size, dict[str, Any]]:
        """Each size's entries: a stage with no references, and one for each number of them."""
        denoiser = self.writer.load(partial(lengths.load_denoiser, self.family), self.family.empty_denoiser())
        counts = range(self.references.most + 1)
        names = {
            (size, count): _named("denoiser", size) + f"-{count}-reference{'s' * (count > 1)}" * (count > 0)
            for size in self.sizes
            for count in counts
        }
        stages, told = {}, text | sampler.step_inputs(self.family, self.sizes[0])
        for (size, count), name in names.items():
            stage = capture.denoiser_stage(self.family, denoiser, size, text=told, references=count)
            stages[name] = guided(stage, self.family, size, negative)
        written = self.writer.write(stages)
        entries = {size: [written[names[size, count]].entry for count in counts] for size in self.sizes}
        return {size: {"denoiser": plain, "withReferences": others} for size, (plain, *others) in entries.items()}

    @jobs.stage("Exporting the decoder")
    def _decoder(self) -> dict[Size, CompiledStage]:
        """It keeps 16 bits: it is small, and its errors go straight into the image."""
        release_memory()
        decoder = self.family.autoencoder.load_decoder(Placement(self.device, torch.float32))

        def stage_for(size: Size) -> Stage:
            stage = capture.decoder_stage(self.family, decoder, size)
            return replace(stage, inputs={"latents": sampler.patchy(stage.inputs["latents"])})

        return self._by_size(stage_for)

    @jobs.stage("Exporting the image encoder")
    def _image_encoder(self, decoded: dict[Size, CompiledStage]) -> dict[Size, CompiledStage]:
        """It is checked on the decoder's results, which look like images and are in the export already."""
        encoder = self.family.autoencoder.load_encoder(Placement(self.device, torch.float32))
        written = self._by_size(lambda size: capture.image_encoder_stage(encoder, decoded[size].outputs["pixels"]))
        self.writer.networks["image_encoder"]["lazy"] = True
        return written

    def _sampler(self, decoded: CompiledStage) -> dict[Size, CompiledStage]:
        preview = sampler.fit_preview(decoded.inputs["latents"], decoded.outputs["pixels"])
        return self._by_size(lambda size: sampler.sampler_stage(self.family, size, preview))

    def _by_size(self, stage_for: Callable[[Size], Stage]) -> dict[Size, CompiledStage]:
        """Write a network with one stage for each size."""
        stages = {size: stage_for(size) for size in self.sizes}
        written = self.writer.write({_named(stage.name, size): stage for size, stage in stages.items()})
        return dict(zip(self.sizes, written.values(), strict=True))

    def _size(self, size: Size) -> dict[str, Any]:
        def settings(is_negative: bool) -> dict[str, list[float]]:
            tensors = self.family.settings_conditioning(size, self.family.defaults.guidance, is_negative)
            return {name: tensor.flatten().tolist() for name, tensor in tensors.items()}

        return {
            "width": size[0],
            "height": size[1],
            "latents": capture.latent_shape(self.family, size),
            "settings": {"prompt": settings(is_negative=False), "negative": settings(is_negative=True)},
            "schedules": sampler.write_schedules(self.folder / WEIGHTS, self.family, size),
        }


def _named(network: str, size: Size) -> str:
    return f"{network}-{size[0]}x{size[1]}"

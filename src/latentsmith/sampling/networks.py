"""Loading each network when it is first needed, and letting it go when another needs its memory."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torch import nn

from latentsmith.compute.attention import attention_for, use_attention
from latentsmith.compute.devices import Placement, release_memory, start_on
from latentsmith.encoders.autoencoder import Autoencoder, VaeDecoder, VaeEncoder
from latentsmith.encoders.base import Conditioning, JoinedEncoder
from latentsmith.events.jobs import note, stage
from latentsmith.families.base import Denoiser, Family
from latentsmith.lora.adapter import Adapter, attach
from latentsmith.models.lora_weights import applied
from latentsmith.sampling.settings import SampleSettings
from latentsmith.weights.compilation import compile_blocks, plan_compile
from latentsmith.weights.memory_plan import (
    EXACT,
    FAST,
    GB,
    USABLE,
    MemoryOptions,
    ParameterCounts,
    fit,
    measure_budget,
    place,
)
from latentsmith.weights.quantized_linear import repeated_blocks

WORKING_VALUES = 750  # For each pixel, at the widest point of the widest denoiser: a block of FLUX.2 dev.
VAE_TENSORS = 12  # Of its narrowest width, for each pixel. A decoder's last block has six of twice that at once.
Network = TypeVar("Network", bound=nn.Module)
Loras = list[tuple[dict[str, Adapter], float]]


class _HeldNetwork(NamedTuple):
    key: Hashable  # Its files, and how it is held.
    needs: tuple[float, float]  # Bytes on the device and on the host.
    network: Any


class Networks:
    """They take turns, so that each has all the memory. With `keeps`, as many stay as fit together.

    Either way a network is held as it would be alone, so the images are the same. Callers keep no reference to one
    while they ask for another.
    """

    def __init__(self, family: Family, settings: SampleSettings, keeps: bool = False) -> None:
        self.placement = placement = family.placement(settings.device, settings.dtype)
        memory = MemoryOptions(settings.quantize, settings.offload, settings.memory, settings.w8a8)
        text_memory = MemoryOptions(settings.quantize_text, settings.offload_text, settings.memory)
        start_on(placement)
        memory.check(placement.device)
        self._budget, self._keeps = measure_budget(placement.device, settings.memory), keeps
        gigabytes = settings.memory or (self._budget.device / USABLE / GB if keeps else None)  # With nothing held.
        self._memory, self._text_memory = (replace(each, memory=gigabytes) for each in (memory, text_memory))
        quantized = replace(placement, quantize=settings.quantize or "none")
        self._compiling = plan_compile(settings.compile, quantized, repays=False)
        if self._compiling.obstacle:
            note(str(self._compiling))
        self._held: dict[str, _HeldNetwork] = {}
        self.encoded: dict[Hashable, Conditioning] = {}  # The last call's prompts, which the next may repeat.

    def text_encoder(self, family: Family, owner: str) -> JoinedEncoder:
        shapes, options = family.text.meta_models().values(), self._text_memory
        counts = ParameterCounts.of(shapes)
        needs = counts.needs(fit(counts, self.placement, options, self._budget, EXACT))

        def load() -> JoinedEncoder:
            return family.text.load(place("text encoder", shapes, self.placement, options, EXACT))

        return self._get(f"{owner} text encoder", text_files(family), needs, 0, load)

    def denoiser(self, family: Family, owner: str, values: int) -> Denoiser:
        """`values` counts the latents of one pass through it, with their references."""
        pixels, shapes = (
            values / family.autoencoder.channels * family.autoencoder.reduction**2,
            [family.meta_denoiser()],
        )
        working, counts = WORKING_VALUES * pixels * self.placement.dtype.itemsize, ParameterCounts.of(shapes)
        order = EXACT if family.quantizes_badly else FAST
        planned = fit(counts, self.placement, self._memory, self._budget.less(working), order)

        @stage("Loading the denoiser")
        def load() -> Denoiser:
            denoiser = family.load_denoiser(place("denoiser", shapes, self.placement, self._memory, order, working))
            kernel = attention_for(self.placement.device, self.placement.dtype)
            use_attention(repeated_blocks(denoiser.network).values(), kernel)
            if self._compiling.is_on:
                compile_blocks(denoiser.network)
            return denoiser

        key = (str(family.denoiser_files), planned)
        return self._get(f"{owner} denoiser", key, counts.needs(planned), working, load)

    def vae_encoder(self, size: tuple[int, int], vae: Autoencoder, placement: Placement) -> VaeEncoder:
        return self._vae_half("encoder", vae, placement, size, vae.load_encoder)

    def vae_decoder(self, size: tuple[int, int], vae: Autoencoder, placement: Placement) -> VaeDecoder:
        return self._vae_half("decoder", vae, placement, size, vae.load_decoder)

    def _vae_half(
        self,
        half: str,
        vae: Autoencoder,
        placement: Placement,
        size: tuple[int, int],
        load: Callable[[Placement], Network],
    ) -> Network:
        weights = sum(each.numel() for each in vae.meta_model().parameters()) * placement.dtype.itemsize
        pixels = math.prod(min(side, vae.tile or side) for side in size)
        width = vae.decoder_width if half == "decoder" else vae.widths[0]
        working = VAE_TENSORS * width * pixels * placement.dtype.itemsize
        key = (str(vae.component), vae.tile)
        return self._get(f"VAE {half} in {placement.dtype}", key, (weights, 0), working, lambda: load(placement))

    def _get(
        self, role: str, key: Hashable, needs: tuple[float, float], working: float, load: Callable[[], Network]
    ) -> Network:
        """Those that are kept longest are the slowest to load again."""
        others = sorted(self._held.keys() - {role}, key=lambda name: (-sum(self._held[name].needs), name))
        room, unwanted = self._budget.less(needs[0] + working, needs[1]), []
        for name in others:
            left = room.less(*self._held[name].needs)
            if self._keeps and min(left.device, left.host) >= 0:
                room = left
            else:
                unwanted.append(name)
        self._let_go(unwanted + [role] * (role in self._held and self._held[role].key != key))
        if role not in self._held:
            self._held[role] = _HeldNetwork(key, needs, load())
        network: Network = self._held[role].network
        return network

    def release(self) -> None:
        self._let_go(list(self._held))

    def _let_go(self, roles: Collection[str]) -> None:
        if roles:
            self._held = {role: held for role, held in self._held.items() if role not in roles}
            release_memory()


def text_files(family: Family) -> Hashable:
    return tuple(str(each.files) for each in family.text.encoders)


@contextmanager
def adapted(family: Family, networks: Mapping[str, nn.Module], loras: Loras) -> Iterator[None]:
    """The LoRAs run beside the weights, which never change, so taking them off leaves nothing of them."""
    with ExitStack() as hooks:
        for role, network in networks.items():
            for handle in attach(network, applied(family, role, loras)):
                hooks.callback(handle.remove)
        yield

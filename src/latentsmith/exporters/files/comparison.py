"""Checking a file of weights: each network is run from it, and compared with the model that it was made from.

The reference has its LoRAs beside its weights, as `sample` does, so merging is checked as well. It is given the
rounding errors that the export's dtype must cause. So the two agree to float32's precision in any dtype, and a fault
cannot hide in the rounding. Weights are read layer by layer, so a model of any size can be checked.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from latentsmith.encoders.autoencoder import VaeDecoder, VaeEncoder, current_name
from latentsmith.events.jobs import progress_bar
from latentsmith.exporters.common.capture import relative_error, require_finite, stoppable
from latentsmith.exporters.common.source import Source
from latentsmith.exporters.common.verdict import failed_check
from latentsmith.families.base import Family
from latentsmith.files.state_dict import Weights, shapes_of
from latentsmith.files.tensor_files import LazyTensor
from latentsmith.lora.adapter import BIAS, Adapter, ModuleAdapter, ReadWeight, attach, changeable
from latentsmith.lora.additive import BiasDifference, Difference
from latentsmith.lora.decomposed import Rescaled
from latentsmith.lora.keys import DENOISER
from latentsmith.lora.low_rank import LoraFactors
from latentsmith.lora.merging import Stacked, chain, settle, steps_of
from latentsmith.models.lora_weights import weight_reader
from latentsmith.models.writer import stored_as
from latentsmith.weights.component import Component
from latentsmith.weights.loader import Rename, matching_weights
from latentsmith.weights.streaming import streamed

TOLERANCE = 2e-4  # Of an output's norm. Summing in another order costs about 1e-6, and one bfloat16 rounding 2e-3.
KEPT_WEIGHT = 0.01  # Of a weight, beside a DoRA's change to it. So float32's rounding of it is within the tolerance.
PROBE_TOKENS = 8
TRY_AGAIN = "Run the command again, in case the disk was at fault."


class ComparedNetwork(NamedTuple):
    """A network to compare. `probe` runs it on small random inputs."""

    files: Component
    empty: Callable[[], nn.Module]
    meta_model: Callable[[], nn.Module]
    rename: Rename
    probe: Callable[[Any, torch.Generator], Sequence[torch.Tensor]]

    def weights(self) -> Weights:
        """They are checked by name and shape, and not yet read."""
        return matching_weights(self.files, shapes_of(self.meta_model().state_dict()), self.rename)

    @torch.no_grad()
    def predict(
        self,
        weights: Weights,
        adapter: Mapping[str, ModuleAdapter] = {},
        rounding: Mapping[str, Callable[[], Difference]] = {},
    ) -> Sequence[torch.Tensor]:
        """Each of `rounding` is as large as its weight, so it is made only while its module runs."""
        network = streamed(self.empty(), stoppable(weights))
        present = changeable(network)
        attach(network, {path: each for path, each in adapter.items() if path in present})
        for path, error in rounding.items():
            network.get_submodule(path.removesuffix(BIAS)).register_forward_hook(partial(_add_error, error))
        return self.probe(network, torch.Generator().manual_seed(0))


def _add_error(error: Callable[[], Difference], module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return error().output(module, inputs[0], output)


def compared_networks(family: Family) -> dict[str, ComparedNetwork]:
    """By role. Nothing is asked of a part until it is used."""
    denoiser = ComparedNetwork(
        family.denoiser_files,
        family.empty_denoiser,
        family.meta_denoiser,
        str,
        lambda network, generator: [family.denoiser_class(network).probe(generator)],
    )
    vae = ComparedNetwork(
        family.model_files.vae,
        lambda: family.autoencoder.empty(),
        lambda: family.autoencoder.meta_model(),
        current_name,
        partial(_probe_vae, family),
    )
    return {DENOISER: denoiser, "vae": vae} | {
        spec.files.folder: ComparedNetwork(spec.files, spec.empty, spec.meta_model, spec.rename, _probe_text)
        for spec in family.text.encoders
    }


def _probe_vae(family: Family, network: nn.Module, generator: torch.Generator) -> list[torch.Tensor]:
    description = family.autoencoder
    pixels = torch.rand(1, 3 + description.has_alpha, *[4 * description.reduction] * 2, generator=generator) * 2 - 1
    posterior = VaeEncoder(network, description)(pixels)
    return [*posterior.values(), VaeDecoder(network, description)(posterior["mean"])]


def _probe_text(network: Any, generator: torch.Generator) -> list[torch.Tensor]:
    output = network(input_ids=torch.randint(network.config.vocab_size, (1, PROBE_TOKENS), generator=generator))
    return [output[name] for name in ("last_hidden_state", "text_embeds") if name in output]


def compare_models(
    source: Source, written: Family, folders: Collection[str], dtype: torch.dtype | None
) -> dict[str, float]:
    """The error of each network in `folders`."""
    plain, merged, reloaded = map(compared_networks, (source.base, source.family, written))
    errors = {}
    with progress_bar("Checking", len(folders)) as bar:
        for role in (role for role, part in plain.items() if part.files.folder in folders):
            base, exact = plain[role].weights(), merged[role].weights()
            reference, rounding = stored_as(base, dtype), {}
            for path in source.adapters.get(role, {}):
                if (key := path if path.endswith(BIAS) else f"{path}.weight") in base:
                    rounding[path] = partial(_rounding_error, path, exact[key], reference[key].dtype)
                    reference[key] = base[key]
            expected = plain[role].predict(reference, _apart(source, role, source.stacked(role)), rounding)
            errors[role] = _error(role, reloaded[role].predict(reloaded[role].weights()), expected)
            bar.advance()
    return errors


def _apart(source: Source, role: str, adapters: Stacked) -> Mapping[str, ModuleAdapter]:
    """Each file's adapter runs by itself, so that making them one is checked too."""
    return chain(settle(adapters, weight_reader(source.base, role, adapters)))


def _rounding_error(path: str, merged: LazyTensor, dtype: torch.dtype) -> Difference:
    exact = merged.read()
    return (BiasDifference if path.endswith(BIAS) else Difference)(exact.to(dtype).float() - exact)


def compare_adapters(
    source: Source,
    meant: Mapping[str, Adapter],
    resized: Mapping[str, Adapter],
    written: Mapping[str, Adapter],
    dtype: torch.dtype,
) -> dict[str, float]:
    """The error of each network that is adapted. A weak LoRA barely moves a prediction, so each module is tried too.

    `meant` is compared with the source. `resized` is that as it was to be written, and is compared with the file.
    """
    parts, errors = compared_networks(source.base), {}
    with progress_bar("Checking", len(source.adapters)) as bar:
        for role in dict.fromkeys([*source.adapters, *written]):
            stacked, own = source.stacked(role), meant.get(role, {})
            rounded = {path: each.to(dtype).to(torch.float32) for path, each in resized.get(role, {}).items()}
            exact, expected, found = (_apart(source, role, [(a, 1.0)]) for a in (own, rounded, written.get(role, {})))
            given, read = _apart(source, role, stacked), weight_reader(source.base, role, [*stacked, (own, 1.0)])
            for path in {*given, *exact, *found}:
                _check_module(path, found.get(path), expected.get(path), read)
                if not (_is_one_lora(given.get(path)) and _is_one_lora(exact.get(path))):
                    _check_module(path, exact.get(path), given.get(path), read)
            part, weights = parts[role], parts[role].weights()
            errors[role] = _error(role, part.predict(weights, found), part.predict(weights, expected))
            bar.advance()
    return errors


def _is_one_lora(adapter: ModuleAdapter | None) -> bool:
    return [type(step) for step in steps_of(adapter)] == [LoraFactors]


def _check_module(path: str, result: ModuleAdapter | None, expected: ModuleAdapter | None, read: ReadWeight) -> None:
    """Only a DoRA's change depends on the weight. It is then known to float32's precision of that weight."""
    if steps := [*steps_of(result), *steps_of(expected)]:
        needs_weight = any(isinstance(step, Rescaled) for step in steps)
        weight = read(path).float() if needs_weight else torch.zeros(steps[0].size[:2])
        changed = [each.apply(weight) if each else weight for each in (result, expected)]
        _error(path, *([each - (1 - KEPT_WEIGHT) * weight if needs_weight else each] for each in changed))


def _error(name: str, results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    require_finite(name, {str(place): each for place, each in enumerate(expected)})
    error = max(relative_error(*pair) for pair in zip(results, expected, strict=True))
    if error > TOLERANCE:
        raise failed_check(f"Its {name} is off by {error:.2g}, and the limit is {TOLERANCE:g}. {TRY_AGAIN}")
    return error


def summary(size: int, errors: dict[str, float] | None) -> dict[str, Any]:
    return {"bytes": size, "verified": errors is not None, "errors": errors or {}, "tolerance": TOLERANCE}

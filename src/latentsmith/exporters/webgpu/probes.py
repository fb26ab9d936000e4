"""The inputs on which a stage's activations are measured, to find which of them float16 can hold."""

from latentsmith.diffusion.schedule import TARGET_TIME
from latentsmith.encoders.base import TextEncoder
from latentsmith.exporters.common.capture import Stage, Tensors
from latentsmith.families.base import Denoiser

LONG_PROMPT = " ".join(
    ['A close-up photograph, f/1.8, of 3 old fishermen (laughing!) under a sign that says "東京 café".'] * 40
)
LATE = 0.05  # Of the example's time, which is near the first step's. That is near the last step's.
CONTRAST = 2


def probes_of(stage: Stage, is_first: bool) -> list[Tensors]:
    """Each costs a pass, so only a network's first stage has one besides its example. The sampler stays in float32."""
    probes = [stage.inputs, stage.inputs | _unlike(stage)] if is_first else [stage.inputs]
    on_device = [{name: each.to(stage.device) for name, each in probe.items()} for probe in probes]
    return [] if stage.name == "sampler" else on_device


def _unlike(stage: Stage) -> Tensors:
    """Inputs as unlike the example's as the stage is likely to be given."""
    if isinstance(stage.module, TextEncoder):
        return stage.module.tokenize([LONG_PROMPT])
    if isinstance(stage.module, Denoiser):
        return {name: LATE * stage.inputs[name] for name in ("time", TARGET_TIME) if name in stage.inputs}
    return {name: CONTRAST * each for name, each in stage.inputs.items()}

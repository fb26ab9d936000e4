"""The inputs on which a stage's activations are measured, to find which of them float16 can hold."""

from latentsmith.encoders.base import TextEncoder
from latentsmith.exporters.common.capture import Stage, Tensors
from latentsmith.families.base import Denoiser

LONG_PROMPT = " ".join(
    ['A close-up photograph, f/1.8, of 3 old fishermen (laughing!) under a sign that says "東京 café".'] * 40
)
LATE = 0.05  # Of the example's time, which is near the first step's. That is near the last step's.
CONTRAST = 2


def probes_of(stage: Stage) -> list[Tensors]:
    """Its example, and one as unlike that as it is likely to be given. The sampler has none, and so stays in float32."""
    if stage.name == "sampler":
        return []
    if isinstance(stage.module, TextEncoder):
        changed = stage.module.tokenize([LONG_PROMPT])
    elif isinstance(stage.module, Denoiser):
        changed = {"time": LATE * stage.inputs["time"]}
    else:
        changed = {name: CONTRAST * each for name, each in stage.inputs.items()}
    probes = stage.inputs, stage.inputs | changed
    return [{name: each.to(stage.device) for name, each in probe.items()} for probe in probes]

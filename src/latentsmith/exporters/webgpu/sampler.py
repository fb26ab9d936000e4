"""Sampling in the browser: every schedule as a table, and one step as a stage that is compiled like the networks."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from latentsmith.diffusion.flow import Flow
from latentsmith.diffusion.process import SAMPLERS
from latentsmith.diffusion.schedule import TARGET_TIME, Schedule, Step
from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.capture import Stage, Tensors, latent_shape
from latentsmith.exporters.webgpu.shards import write_shards
from latentsmith.families.base import Family
from latentsmith.files.tensor_files import tensor_bytes
from latentsmith.quiet import quietly

MAX_STEPS = 100
DISTILLED_STEPS = 50  # The default of diffusers' LCMScheduler.
# A table's row for each step. The runtime reads some by name, and hands the whole row to the stage.
COLUMNS = (
    *("time", "noiseScale", "inputScale", "nextInputScale"),
    *("estimateOfLatents", "estimateOfPrediction", "ofLatents", "ofEstimate", "ofPrevious", "ofNoise"),
    *("alpha", "sigma", "targetTime"),
)


@quietly()  # Each of the hundreds of schedules would otherwise turn logging off and on, which is most of its time.
def write_schedules(folder: Path, family: Family, size: tuple[int, int]) -> dict[str, Any]:
    """For each sampler, the rows for 1 step, then those for 2, and so on for as many as it can take."""
    _, _, height, width = latent_shape(family, size)
    tables = {}
    for sampler in SAMPLERS:
        schedules = []
        for count in range(1, MAX_STEPS + 1):
            try:
                schedules.append(_rows(family.process.schedule(sampler, count, height * width)))
            except LatentsmithError:
                break
        if schedules:
            rows = write_shards(folder, tensor_bytes(torch.cat(schedules)))
            tables[sampler] = {"lengths": [len(each) for each in schedules], "rows": rows}
    return tables


def write_shortening(folder: Path, family: Family) -> dict[str, Any]:
    """What the runtime needs to leave out steps for an init image, as `sampling.init_image.shortened` does."""
    is_flow = isinstance(family.process, Flow)
    if is_flow or family.defaults.guided != "as input":
        return {"roundsUp": is_flow}
    count = family.scheduler_config.get("original_inference_steps", DISTILLED_STEPS)
    rows = _rows(family.process.schedule("lcm", count, cells=0))
    return {"roundsUp": False, "distilled": write_shards(folder, tensor_bytes(rows))}


def _rows(schedule: Schedule) -> torch.Tensor:
    following = [*(step.input_scale for step in schedule.steps[1:]), 1.0]

    def row(step: Step, next_scale: float) -> tuple[float, ...]:
        scales, target = (schedule.noise_scale, step.input_scale, next_scale), step.inputs.get(TARGET_TIME, step.time)
        return step.time, *scales, *step.estimate, *step.update, *step.level, target

    return torch.tensor(list(map(row, schedule.steps, following)), dtype=torch.float32)


def step_inputs(family: Family, size: tuple[int, int]) -> Tensors:
    """An example of what the denoiser is told of a step besides its time."""
    _, _, height, width = latent_shape(family, size)
    step = family.process.schedule(family.defaults.sampler, 4, height * width).steps[2]
    return {name: torch.tensor([value]) for name, value in step.inputs.items()}


def sampler_stage(family: Family, size: tuple[int, int], preview: nn.Linear) -> Stage:
    """The body of `diffusion.schedule.denoise`, with guidance before it and a preview after it."""

    def step(colours: nn.Module, given: Tensors) -> Tensors:
        row, latents = dict(zip(COLUMNS, given["row"].split(1), strict=True)), given["latents"]
        prediction = given["contrary"] + given["guidance"] * (given["prediction"] - given["contrary"])
        estimate = row["estimateOfLatents"] * latents + row["estimateOfPrediction"] * prediction
        latents = row["ofLatents"] * latents + row["ofEstimate"] * estimate + row["ofPrevious"] * given["previous"]
        latents = latents + row["ofNoise"] * family.arrange_step_noise(given["noise"])
        return {
            "latents": latents,
            "scaled": latents * row["nextInputScale"],
            "previous": estimate,
            "preview": colours(estimate.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        }

    shapes: dict[str, tuple[int, ...]] = {"row": (len(COLUMNS),), "guidance": (1,)}
    shapes |= dict.fromkeys(("latents", "prediction", "contrary", "previous", "noise"), latent_shape(family, size))
    generator = torch.Generator().manual_seed(0)
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return Stage("sampler", preview, step, inputs)


def patchy(noise: torch.Tensor) -> torch.Tensor:
    """Latents with patches of colour, as an image has, from white noise. A preview can be fitted to them."""
    patches = functional.interpolate(noise[..., ::4, ::4], noise.shape[2:]).flip(2, 3)
    return 0.8 * patches + 0.6 * noise


def fit_preview(latents: torch.Tensor, pixels: torch.Tensor) -> nn.Linear:
    """The linear map from a latent cell that best gives its colour in the decoded image, by ridge regression."""
    cells = functional.pad(latents[0].flatten(1).T, (0, 1), value=1)
    colours = functional.adaptive_avg_pool2d(pixels, (latents.shape[2], latents.shape[3]))[0].flatten(1).T
    solution = torch.linalg.solve(cells.T @ cells + torch.eye(cells.shape[1]), cells.T @ colours)
    layer = nn.Linear(latents.shape[1], 3, device="meta")
    layer.load_state_dict({"weight": solution[:-1].T.contiguous(), "bias": solution[-1]}, assign=True)
    return layer.requires_grad_(False)

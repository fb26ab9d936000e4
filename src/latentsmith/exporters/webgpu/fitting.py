"""Rounding a layer so that its outputs change least, for the inputs that it really gets.

The squared change in an output is e·H·e, for the errors e of its weights and the inputs' second moments H. Each group's
range is the least-squares one under H's diagonal, as llama.cpp's are under an importance matrix. What a group gets
wrong, the later groups make up for, as in GPTQ (Frantar et al. 2023). H is taken as a diagonal plus a few principal
directions, U·Uᵀ. That is all that a few prompts can tell, and keeps the work in proportion to the number of weights.
"""

from itertools import product
from typing import NamedTuple

import torch

from latentsmith.events.jobs import check_stop
from latentsmith.exporters.webgpu.matrices import GROUP, LEAST_SPAN, Quantized, flatten, in_groups, to_half

DIRECTIONS = 128  # On SmolLM2, half as many lose 0.5 dB, and twice as many gain nothing.
DAMPING = 0.3  # This share of each input is taken to be unlike any that was seen.
FLOOR = 0.01  # Of the median mean square. An input that was never active may yet be.
# The grids that are tried on a group: how many more steps span it than the codes have, and a shift, in steps.
GRIDS = tuple(product((-0.6, 0.2, 1.0), (-0.33, 0.0, 0.33)))
CACHED_OUTPUTS = 2048  # A CPU fits this many at once, so that a group's work stays in its cache.


class InputMoments(NamedTuple):
    """Of a layer's inputs, in the order of `flatten`, on the CPU. H is about diag(own) + directions·directionsᵀ."""

    squares: torch.Tensor  # (groups, GROUP): H's diagonal.
    own: torch.Tensor
    directions: torch.Tensor  # (groups, GROUP, directions).

    @classmethod
    def of(cls, squares: torch.Tensor, rows: torch.Tensor) -> "InputMoments":
        """From the inputs' sums of squares, and rows of them that are scaled to have about the same sums."""
        greatest = squares.max().clamp(min=1e-30)
        squares, rows = in_groups(squares[None] / greatest)[0], in_groups(rows.float() / greatest.sqrt()).flatten(1)
        squares = squares + (FLOOR * squares.median()).clamp(min=1e-12)
        # A randomized range finder (Halko et al. 2011). Standardising leaves lone large inputs to the diagonal.
        standard = rows / squares.flatten().sqrt()
        start = torch.randn(squares.numel(), DIRECTIONS, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(standard @ start).Q
        basis = torch.linalg.qr(standard @ (standard.T @ basis)).Q
        directions = (rows.T @ basis).view(*squares.shape, -1)
        return cls(squares, (squares - directions.square().sum(2)).clamp(min=0) + DAMPING * squares, directions)


def fit(weight: torch.Tensor, moments: InputMoments, bits: int) -> Quantized:
    """It works on the weight's device. The groups that matter most go first, while others are left to correct them."""
    order = moments.squares.sum(1).argsort(descending=True, stable=True)
    directions = moments.directions[order]
    plan = [each.to(weight.device) for each in (directions, *_corrections(moments.own[order], directions))]
    grids, top = torch.tensor(GRIDS, device=weight.device).T[..., None, None], 2**bits - 1

    def fit_outputs(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        check_stop()
        groups = in_groups(flatten(rows)).flatten(1).T.contiguous().view(len(order), GROUP, -1)
        levels = torch.empty_like(groups, dtype=torch.uint8)
        ranges = groups.new_empty(2, len(order), len(rows), dtype=torch.float16)
        residual = groups.new_zeros(directions.shape[2], len(rows), dtype=torch.float32)  # Uᵀ·e, so far.
        for place, along, gain, importance in zip(order.tolist(), *plan, strict=True):
            exact = groups[place].float()
            target = torch.addmm(exact, gain, residual, alpha=-1)
            ranges[:, place] = _best_range(target, importance, top, grids)
            span, lowest = ranges[:, place].float()
            levels[place] = chosen = target.sub_(lowest).mul_(top / span).round_().clamp_(0, top)
            residual.addmm_(along.T, chosen.mul_(span / top).add_(lowest).sub_(exact))
        return levels.flatten(0, 1).T.contiguous(), *to_half(ranges).mT

    parts = weight.detach().split(CACHED_OUTPUTS if weight.is_cpu else len(weight))
    levels, span, lowest = map(torch.cat, zip(*map(fit_outputs, parts), strict=True))
    return Quantized.of(levels, span, lowest, weight.shape, bits)


def _corrections(own: torch.Tensor, directions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each group, how far its weights should move for the residual, and what an error in each then costs.

    With D and U of this group and the later ones, the first is D⁻¹·U·(I + Uᵀ·D⁻¹·U)⁻¹, by Woodbury's identity. The
    second is the reciprocal of the diagonal of their H⁻¹.
    """
    own, directions = own.double(), directions.double()
    scaled = directions / own[..., None]
    remaining = (directions.mT @ scaled).flip(0).cumsum(0).flip(0) + torch.eye(directions.shape[2])
    gain = torch.cholesky_solve(scaled.mT, torch.linalg.cholesky(remaining)).mT
    cost = own / (1 - (gain * directions).sum(2)).clamp(min=1e-6)
    cost = cost.clamp(min=1e-6 * cost.amax(1, keepdim=True))  # So that float32 still sees the least of them.
    return gain.float().contiguous(), (cost / cost.sum(1, keepdim=True)).float()


def _best_range(target: torch.Tensor, importance: torch.Tensor, top: int, grids: torch.Tensor) -> torch.Tensor:
    """The span and the lowest value for each output, from (GROUP, outputs): a weighted regression on a grid's codes."""
    least, mean = target.amin(0), importance @ target
    width, (more, shift) = (target.amax(0) - least).clamp_(min=LEAST_SPAN), grids
    codes = ((target - least).div_(width) * (top + more)).add_(shift - more / 2).round_().clamp_(0, top)
    weights = importance.expand(len(codes), 1, -1)
    centre = weights @ codes
    codes -= centre
    covariance = weights @ (codes * (target - mean))
    step = covariance / (weights @ codes.square_()).clamp_(min=1e-12)
    best = (step * covariance).max(0, keepdim=True).indices
    step, centre = step.gather(0, best).flatten(), centre.gather(0, best).flatten()
    return torch.stack([(step * top).clamp_(min=LEAST_SPAN), mean - step * centre])

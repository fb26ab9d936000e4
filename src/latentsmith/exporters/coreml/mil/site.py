"""What each rule of the lowering is given: the operator's place in the graph, and the program so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latentsmith.exporters.common.graph import Site
from latentsmith.exporters.coreml.mil.program import MilBuilder, Operand
from latentsmith.exporters.coreml.mil.views import CHANNELS_FIRST, AxisView, Order, held_shape
from latentsmith.exporters.settings import AttentionForm

GroupScales = Mapping[str, torch.Tensor]  # For a group norm, by its layer: a factor for each group's input.


@dataclass(frozen=True)
class MilSite(Site):
    builder: MilBuilder
    form: AttentionForm
    never_widens: bool
    group_scales: GroupScales

    def take(self, view: AxisView, order: Order | None = None, shape: Sequence[int] | None = None) -> Operand:
        """An operand, in the result's dtype."""
        return self.builder.cast(view.arranged(self.builder, order, shape), self.dtype)

    def cast(self, view: AxisView) -> AxisView:
        return view._replace(data=self.builder.cast(view.data, self.dtype))

    def number(self, value: float) -> torch.Tensor:
        return torch.tensor(value, dtype=self.dtype)

    def give(self, kind: str, order: Order | None = None, /, **arguments: Any) -> AxisView:
        """Emit the operation that gives the result, which comes out in `order`."""
        order = tuple(range(len(self.shape))) if order is None else order
        data = self.builder.emit(kind, held_shape(self.shape, order), self.dtype, **arguments)
        return AxisView(data, self.shape, order)

    @property
    def token_order(self) -> Order | None:
        return CHANNELS_FIRST if self.form != "original" and len(self.shape) == 3 else None

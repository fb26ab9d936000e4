"""peft's linear LoRA layer, with a cheaper forward pass."""

import torch
from peft.tuners.lora import Linear

ADAPTER = "default"


class LeanLinear(Linear):  # type: ignore[misc]
    """peft widens the input to float32, and makes three more tensors of the output's size. This makes none."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        result: torch.Tensor = self.base_layer(rows)
        down, up = (side[ADAPTER].weight.to(result.dtype) for side in (self.lora_A, self.lora_B))
        result.addmm_(rows.to(result.dtype) @ down.T, up.T, alpha=self.scaling[ADAPTER])
        return result.view(*x.shape[:-1], -1)

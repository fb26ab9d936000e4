"""peft's linear LoRA layer, with a cheaper forward pass."""

import torch
from peft.tuners.lora import Linear

from latentsmith.runtime.products import frozen_linear
from latentsmith.runtime.recomputing import not_recomputed

ADAPTER = "default"


class LeanLinear(Linear):  # type: ignore[misc]
    """peft widens the input to float32, and makes three more tensors of the output's size. This makes none."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        narrow = rows @ self.lora_A[ADAPTER].weight.to(rows.dtype).T
        with not_recomputed():
            base = self.base_layer
            result = frozen_linear(rows, base.weight, base.bias) if type(base) is torch.nn.Linear else base(rows)
            up = self.lora_B[ADAPTER].weight.to(result.dtype)
            if torch.compiler.is_compiling():  # It would add to a copy. This sum goes into the kernel that follows.
                result = result + self.scaling[ADAPTER] * (narrow.to(result.dtype) @ up.T)
            else:
                result.addmm_(narrow.to(result.dtype), up.T, alpha=self.scaling[ADAPTER])
        return result.view(*x.shape[:-1], -1)

"""The forms that a weight matrix can be held in. Each is unpacked for a product, so sums keep their precision."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from latentsmith.runtime.extras import bitsandbytes

Parts = tuple[torch.Tensor, ...]
NF4_BLOCK = 64


class Form(ABC):
    @abstractmethod
    def pack(self, weight: torch.Tensor, dtype: torch.dtype) -> Parts:
        """`dtype` is what it will be unpacked to. The parts share no memory with `weight`."""

    @abstractmethod
    def unpack(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor: ...

    @abstractmethod
    def bytes_per_value(self, dtype: torch.dtype) -> float: ...


class Exact(Form):
    def pack(self, weight: torch.Tensor, dtype: torch.dtype) -> Parts:
        return (weight.to(dtype, copy=True),)

    def unpack(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        return parts[0]

    def bytes_per_value(self, dtype: torch.dtype) -> float:
        return dtype.itemsize


@dataclass(frozen=True)
class RowScaled(Form):
    """One byte a value, and one scale for each output."""

    codes: torch.dtype
    largest: float

    def pack(self, weight: torch.Tensor, dtype: torch.dtype) -> Parts:
        values = weight.to(torch.float32, copy=True)
        peaks = torch.linalg.vector_norm(values, torch.inf, dim=1, keepdim=True)
        limits = torch.finfo(dtype)
        scale = (peaks / self.largest).clamp(min=limits.tiny * limits.eps).to(dtype)  # Rounded before it is divided by.
        values.div_(scale).clamp_(-self.largest, self.largest)
        return (values if self.codes.is_floating_point else values.round_()).to(self.codes), scale

    def unpack(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        codes, scale = parts
        return codes.to(dtype).mul_(scale)

    def bytes_per_value(self, dtype: torch.dtype) -> float:
        return 1


class NormalFloat4(Form):
    """Sixteen quantiles of a normal distribution, scaled for each block of values (Dettmers et al. 2023)."""

    def pack(self, weight: torch.Tensor, dtype: torch.dtype) -> Parts:
        codes, state = bitsandbytes().functional.quantize_4bit(weight.to(dtype), blocksize=NF4_BLOCK, quant_type="nf4")
        return codes, state.absmax

    def unpack(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        library, (codes, peaks) = bitsandbytes().functional, parts
        state = library.QuantState(peaks, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
        weight: torch.Tensor = library.dequantize_4bit(codes, state)
        return weight

    def bytes_per_value(self, dtype: torch.dtype) -> float:
        return 0.5 + torch.float32.itemsize / NF4_BLOCK


FORMS: dict[str, Form] = {
    "none": Exact(),
    "int8": RowScaled(torch.int8, 127),
    "fp8": RowScaled(torch.float8_e4m3fn, 448),
    "nf4": NormalFloat4(),
}

"""Moving batches to an NVIDIA card and results back while it computes: pinned memory, and a stream for each way."""

from collections.abc import Callable
from functools import cache

import torch

Tensors = dict[str, torch.Tensor]


@cache
def _copy_stream(device: torch.device, way: str) -> torch.cuda.Stream:
    """On one stream, an upload would queue behind a download that waits for the batch before."""
    return torch.cuda.Stream(device)


def upload(batch: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Work that is queued after this waits for the copy. The caller does not."""
    if device.type != "cuda":
        return batch.to(device)
    copying, computing = _copy_stream(device, "up"), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        uploaded = batch.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    uploaded.record_stream(computing)
    return uploaded


def start_download(results: list[Tensors]) -> Callable[[], list[Tensors]]:
    """The function that it gives waits for these results alone, and not for what has been queued since."""
    on_card = [tensor for result in results for tensor in result.values() if tensor.is_cuda]
    if not on_card:
        return lambda: [{name: tensor.cpu() for name, tensor in result.items()} for result in results]
    copying, copied = _copy_stream(on_card[0].device, "down"), torch.cuda.Event(blocking=True)
    copying.wait_stream(torch.cuda.current_stream(on_card[0].device))
    with torch.cuda.stream(copying):  # A copy that does not block goes to pinned memory.
        copies = [{name: tensor.to("cpu", non_blocking=True) for name, tensor in each.items()} for each in results]
    copied.record(copying)
    for tensor in on_card:
        tensor.record_stream(copying)

    def wait() -> list[Tensors]:
        copied.synchronize()
        return copies

    return wait

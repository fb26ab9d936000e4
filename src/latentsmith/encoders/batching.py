"""Taking apart a batch of captions of different lengths, for a denoiser whose result padding would change."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import distributed, nn

from latentsmith.compute.sharding import is_sharded
from latentsmith.encoders.base import TEXT_MASK, Conditioning

Predict = Callable[[torch.Tensor, torch.Tensor, Conditioning], torch.Tensor]


def text_lengths(conditioning: Conditioning) -> list[int]:
    if TEXT_MASK in conditioning:
        return list(conditioning[TEXT_MASK].count_nonzero(1).tolist())
    return [conditioning["hidden"].shape[1]] * len(conditioning["hidden"])


def own_rows(conditioning: Conditioning) -> list[torch.Tensor]:
    """Each sample's `hidden`, without what `stack` filled it with."""
    return [rows[:length] for rows, length in zip(conditioning["hidden"], text_lengths(conditioning), strict=True)]


def without_filling(conditioning: Conditioning) -> Conditioning:
    """Of samples that all have one length, and were taken from a batch with longer ones."""
    if TEXT_MASK not in conditioning:
        return conditioning
    others = {name: tensor for name, tensor in conditioning.items() if name != TEXT_MASK}
    return others | {"hidden": torch.stack(own_rows(conditioning))}


def by_length(
    predict: Predict, network: nn.Module, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning
) -> torch.Tensor:
    """Predict in one pass for each length of text. No pass has a mask, so each may have the fastest attention."""
    groups: dict[int, list[int]] = defaultdict(list)
    for index, length in enumerate(text_lengths(conditioning)):
        groups[length].append(index)
    spare = _most_passes(len(groups), network, latents.device) - len(groups)
    if TEXT_MASK not in conditioning and not spare:
        return predict(latents, time, conditioning)

    def one_pass(group: list[int]) -> torch.Tensor:
        return predict(latents[group], time[group], without_filling({n: t[group] for n, t in conditioning.items()}))

    order = [index for group in groups.values() for index in group]
    prediction = torch.cat(list(map(one_pass, groups.values())))[list(map(order.index, range(len(order))))]
    return prediction + sum(0 * one_pass([0]) for _ in range(spare))


def _most_passes(own: int, network: nn.Module, device: torch.device) -> int:
    """Processes that each hold a slice of the network must all take as many passes, forward and backward."""
    if not is_sharded(next(network.parameters())):
        return own
    most = torch.tensor(own, device=device)
    distributed.all_reduce(most, distributed.ReduceOp.MAX)
    return int(most)

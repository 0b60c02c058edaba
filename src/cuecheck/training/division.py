"""Dividing each batch among processes, and adding up what they learn from it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cuecheck.runtime.team import Team

_FEWEST, _FEWEST_FOR_NORMS = 2, 8  # images for a process; batch statistics of fewer are too noisy


@dataclass(frozen=True)
class Share:
    """One process's part of a batch. A process with no part repeats one, and counts for nothing."""

    team: Team
    part: int
    parts: int
    own: slice  # of the batch's rows
    weight: float  # its fraction of them

    def whole(self, values: Tensor) -> Tensor:
        with self.team.alone(False):
            found = self.team.each("whole batch", lambda: values.detach().cpu().clone())
        parts = [part.to(values.device) for part in found[: self.parts]]
        if values.requires_grad:
            # A loss of the whole batch is weighted like any other, which must not shrink its slope.
            parts[self.part] = values.detach() + (values - values.detach()) / (self.weight or 1)
        return torch.cat(parts)


class Division:
    def __init__(self, team: Team, parts: nn.Module, divisible: bool) -> None:
        self._team, self._divisible = team, divisible
        self._weights = [weight for weight in parts.parameters() if weight.requires_grad]
        self._norms = [m for m in parts.modules() if getattr(m, "running_mean", None) is not None]

    def workers(self, images: int) -> int:
        """How many processes have a part of a batch of so many."""
        most = images // (_FEWEST_FOR_NORMS if self._norms else _FEWEST) if self._divisible else 1
        return max(min(self._team.size, most), 1)

    def share(self, images: int) -> Share:
        parts, rank = self.workers(images), self._team.rank
        edges = [images * number // parts for number in range(parts + 1)]
        start, stop = list(itertools.pairwise(edges))[part := rank % parts]
        weight = (stop - start) / images if rank < parts else 0.0
        return Share(self._team, part, parts, slice(start, stop), weight)

    @torch.no_grad()
    def combine(self, loss: Tensor, share: Share) -> Tensor:
        """Gives every process the whole batch's gradients and running statistics, and its loss."""
        loss = loss.detach().clone()
        reached = torch.tensor([float(w.grad is not None) for w in self._weights]).to(loss.device)
        slopes = [torch.zeros_like(w) if w.grad is None else w.grad for w in self._weights]
        names = "running_mean", "running_var"
        running = [norm.get_buffer(name) for norm in self._norms if norm.training for name in names]
        self._average([loss, reached, *slopes, *running], share.weight)
        for weight, slope, anywhere in zip(self._weights, slopes, reached.tolist(), strict=True):
            weight.grad = slope if anywhere else None  # one that no loss reached must not decay
        return loss

    def _average(self, tensors: Sequence[Tensor], weight: float) -> None:
        flat = torch.cat([tensor.reshape(-1).float() for tensor in tensors]).mul_(weight)
        self._team.each(("sum", len(flat)), lambda: None)
        totals = self._team.summed(flat).split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view(tensor.shape))

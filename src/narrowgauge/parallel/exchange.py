"""`ExpertExchange`: sends each rank's own tokens to the ranks that have their experts, and back, with gradients."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ..moe.routing import Routing, combine, permute
from .ranks import Ranks


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.back = received, sent, group
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        return _AllToAll.apply(upstream, *ctx.back), None, None, None


class Journey(NamedTuple):
    """What takes rows home again."""

    outbound: Routing  # of this rank's tokens, among all experts
    inbound: Routing  # of the rows that came, among this rank's
    sent: list[int]
    received: list[int]

    @property
    def splits(self) -> torch.Tensor:
        """The rows of each of this rank's experts."""
        return self.inbound.splits


class ExpertExchange:
    """Each rank of `group` has an equal run of the `experts`, and any number of tokens."""

    def __init__(self, experts: int, group: Any = None) -> None:
        self._ranks = Ranks(group)
        with self._ranks.together() as facts:
            facts.update(experts=experts)
            self.experts, self._all = self._ranks.share("experts", experts), experts

    def dispatch(self, x: torch.Tensor, expert_ids: torch.Tensor) -> tuple[torch.Tensor, Journey]:
        """As `permute`, for this rank's experts and all ranks' tokens. It waits for the device once, for the counts."""
        size, group, own = self._ranks.size, self._ranks.group, self._all // self._ranks.size
        rows, outbound = permute(x, expert_ids, self._all)
        counts = torch.empty_like(outbound.splits)
        dist.all_to_all_single(counts, outbound.splits.contiguous(), group=group)
        sent, received = torch.stack([outbound.splits, counts]).view(2, size, own).sum(2).tolist()
        arrived = _AllToAll.apply(rows[: sum(sent)], sent, received, group)
        ids = torch.arange(own, device=x.device).repeat(size).repeat_interleave(counts, output_size=len(arrived))
        rows, inbound = permute(arrived, ids[:, None], own)
        return rows, Journey(outbound, inbound, sent, received)

    def combine(self, y: torch.Tensor, journey: Journey, expert_weights: torch.Tensor | None = None) -> torch.Tensor:
        """As `combine`: the weighted sum for each of this rank's tokens."""
        outbound, inbound, sent, received = journey
        rows = _AllToAll.apply(combine(y, inbound), received, sent, self._ranks.group)
        if unused := len(outbound.slots) - len(rows):
            rows = F.pad(rows, (0, 0, 0, unused))
        return combine(rows, outbound, expert_weights)

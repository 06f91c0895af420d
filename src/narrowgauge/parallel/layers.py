"""What follows attention on the same ranks. Each layer takes whole quantised weights, and keeps its part of them."""

from typing import Any

import torch
import torch.nn.functional as F

from ..formats.fp8_format import BLOCK
from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_weight import IntWeight
from ..gemm.api import linear
from ..gemm.checks import Weight
from ..moe.api import moe
from ..runtime.sizes import ceil_div
from .ranks import Ranks

Optional = torch.Tensor | None


def _shape(name: str, weight: Weight, axes: int) -> tuple[int, ...]:
    if not isinstance(weight, IntWeight | FP8Tensor) or len(weight.shape) != axes:
        raise ValueError(f"{name} is {weight!r:.80}; it must be an IntWeight or an FP8Tensor of {axes} axes")
    return tuple(weight.shape)


def _own(part: Weight) -> Weight:
    """A slice of an FP8 weight is a view, which would keep the whole."""
    return part if isinstance(part, IntWeight) else FP8Tensor(part.data, part.scales, part.block).prepare()


class _Columns:
    """Some columns of a weight, whose products the ranks sum. Only the first adds the bias and the residual."""

    def __init__(self, ranks: Ranks, weight: Weight, bias: Optional, span: slice) -> None:
        # FP8 blocks cannot be cut, so such a part starts early, and zeros are put in front of x.
        self._lead = span.start % BLOCK if isinstance(weight, FP8Tensor) and weight.block[1] else 0
        self._ranks, self.weight = ranks, _own(weight[:, span.start - self._lead : span.stop])
        self._bias = None if bias is None or ranks.rank else bias.detach()

    def __call__(self, x: torch.Tensor, *, residual: Optional = None) -> torch.Tensor:
        x = F.pad(x, (self._lead, 0)) if self._lead else x
        return self._ranks.sum(linear(x, self.weight, self._bias, residual=None if self._ranks.rank else residual))


class RowParallelLinear(_Columns):
    """Each rank gives its equal share of x's columns, as `Helix` leaves them, and all get x @ weight.T + bias."""

    def __init__(self, weight: Weight, bias: Optional = None, group: Any = None) -> None:
        ranks = Ranks(group)
        with ranks.together() as facts:
            facts.update({"the weight's shape": _shape("weight", weight, 2), "having a bias": bias is not None})
            super().__init__(ranks, weight, bias, ranks.share("the weight's width", weight.shape[1]))


class ParallelMLP:
    """A gated MLP, of which each rank has some inner channels. All give the same x, and get the same result."""

    def __init__(self, gate_up: Weight, down: Weight, group: Any = None, *, activation: str = "silu") -> None:
        ranks, self._activation = Ranks(group), activation
        with ranks.together() as facts:
            hidden, inner = _shape("down", down, 2)
            facts.update({"down's shape": (hidden, inner), "activation": activation})
            if _shape("gate_up", gate_up, 2) != (2 * inner, hidden) or inner < ranks.size:
                wanted = f"{(2 * inner, hidden)}, with an inner channel for each rank"
                raise ValueError(f"gate_up has shape {tuple(gate_up.shape)}; it must be {wanted}")
            unit = BLOCK if inner >= BLOCK * ranks.size else 1  # so that no group is cut
            units = ceil_div(inner, unit)
            start, stop = (min(rank * units // ranks.size * unit, inner) for rank in (ranks.rank, ranks.rank + 1))
            halves: Any = [gate_up[start:stop], gate_up[inner + start : inner + stop]]
            self.gate_up, self._down = type(gate_up).cat(halves), _Columns(ranks, down, None, slice(start, stop))

    def __call__(self, x: torch.Tensor, *, residual: Optional = None) -> torch.Tensor:
        return self._down(linear(x, self.gate_up, activation=self._activation, gated=True), residual=residual)


class ParallelExperts:
    """`moe`, of which each rank has an equal run of experts. All give the same tokens, and get the same result."""

    def __init__(self, gate_up: Weight, down: Weight, group: Any = None, *, activation: str = "silu") -> None:
        self._ranks, self._activation = Ranks(group), activation
        with self._ranks.together() as facts:
            shapes = _shape("gate_up", gate_up, 3), _shape("down", down, 3)
            facts.update({"the experts' shapes": shapes, "activation": activation})
            self.experts = self._ranks.share("the number of experts", down.shape[0])
            self.gate_up, self.down = _own(gate_up[self.experts]), _own(down[self.experts])

    def __call__(self, x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor) -> torch.Tensor:
        own = expert_ids - self.experts.start
        return self._ranks.sum(moe(x, self.gate_up, self.down, own, expert_weights, activation=self._activation))

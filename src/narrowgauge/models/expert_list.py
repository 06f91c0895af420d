"""`ExpertList`: a checkpoint's experts that cannot be stacked, as when each has an act-order of its own."""

from collections.abc import Iterable

import torch

from ..gemm.checks import Weight
from ..gemm.epilogue import ACTIVATIONS
from ..nn import QuantizedLinear
from .experts import PROJECTIONS


class ExpertList(torch.nn.Module):
    """It waits for the routing, and then runs each expert that has tokens."""

    def __init__(self, experts: Iterable[Iterable[Weight | torch.Tensor]], activation: str | None) -> None:
        super().__init__()
        for index, matrices in enumerate(experts):
            self.add_module(str(index), torch.nn.ModuleDict(dict(zip(PROJECTIONS, map(_layer, matrices), strict=True))))
        self.activation, self.num_experts = activation, len(self._modules)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            if 0 <= index < self.num_experts:
                gate, up, down = (self.get_submodule(f"{index}.{name}") for name in PROJECTIONS)
                tokens, choices = (top_k_index == index).nonzero(as_tuple=True)
                x = hidden_states[tokens]
                inner = ACTIVATIONS[self.activation](gate(x).float()) * up(x)
                total.index_add_(0, tokens, down(inner.to(x.dtype)).float() * top_k_weights[tokens, choices, None])
        return total.to(hidden_states.dtype)


def _layer(matrix: Weight | torch.Tensor) -> torch.nn.Linear:
    if not isinstance(matrix, torch.Tensor):
        return QuantizedLinear(matrix)
    layer = torch.nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(matrix)
    return layer

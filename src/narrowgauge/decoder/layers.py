"""The fused forward pass of a decoder, over plain descriptions of its layers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..attention.rope import Rope
from .norms import Norm, add_and_normalize, normalize_heads
from .products import Affine, Experts, add_experts, project
from .step import Sight, Step


class Attention(NamedTuple):
    qkv: tuple[Affine, ...]
    out: tuple[Affine, ...]
    heads: tuple[int, int, int]  # of q, k and v
    norms: tuple[Norm, Norm] | None  # of q's heads and k's
    sight: Sight
    rope: int  # which of the model's


class Gated(NamedTuple):
    gate_up: tuple[Affine, ...]
    down: tuple[Affine, ...]
    activation: str


class Layer(NamedTuple):
    """Each half has a norm in front, and in some models one behind, before the residual."""

    attention: Attention
    mlp: Gated | Experts
    before: tuple[Norm, Norm]
    after: tuple[Norm, Norm] | None


def _attend(qkv: torch.Tensor, attention: Attention, step: Step, index: int, rope: Rope, batch: int) -> torch.Tensor:
    queries, keys, _ = attention.heads
    heads = qkv.view(len(qkv), sum(attention.heads), -1)
    if attention.norms is not None:
        normalize_heads(heads[:, : queries + keys], queries, *attention.norms)
    q, k, v = heads.view(batch, -1, *heads.shape[1:]).split_with_sizes(attention.heads, 2)
    return step.attend(index, q, k, v, rope, attention.sight).reshape(len(qkv), -1)


def run_layers(
    embedded: torch.Tensor, layers: Sequence[Layer], last_norm: Norm, step: Step, ropes: Sequence[Rope]
) -> tuple[torch.Tensor, Norm | None]:
    """From `[batch, new, hidden]` to a row for each token, and the norm that those have yet to pass, if any."""
    x = hidden = embedded.flatten(0, 1)
    norms = [*(layer.before[0] for layer in layers), last_norm]
    pending: Norm | None = norms[0]
    for index, (attention, mlp, (_, norm), after) in enumerate(layers):
        qkv = project(x, attention.qkv, pending)
        mixed = _attend(qkv, attention, step, index, ropes[attention.rope], len(embedded))
        if after is not None and isinstance(mlp, Gated):
            x, hidden = add_and_normalize(project(mixed, attention.out), after[0], hidden, norm)
            y = project(project(x, mlp.gate_up, None, mlp.activation), mlp.down)
            (x, hidden), pending = add_and_normalize(y, after[1], hidden, norms[index + 1]), None
            continue
        hidden = project(mixed, attention.out, residual=hidden)
        if isinstance(mlp, Experts):
            hidden = add_experts(hidden, norm, mlp)
        else:
            hidden = project(project(hidden, mlp.gate_up, norm, mlp.activation), mlp.down, residual=hidden)
        x, pending = hidden, norms[index + 1]
    return x, pending

"""A decoder's matrix products, each with as much of what surrounds it as its kernel can take."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..formats.int_weight import IntWeight
from ..gemm.api import linear
from ..gemm.checks import Weight
from ..gemm.epilogue import ACTIVATIONS, Epilogue
from ..moe.api import moe
from ..runtime.plans import Plans, kinds
from .norms import Norm, Router, normalize, route

Optional = torch.Tensor | None


class Affine(NamedTuple):
    weight: Weight | torch.Tensor
    bias: Optional


class Experts(NamedTuple):
    router: Router
    gate_up: Weight
    down: Weight
    activation: str


def _plan_normed(x: torch.Tensor, weight: Weight, bias: Optional, activation: str | None, eps: float) -> Any:
    """A function of x, the weight, the bias and the gains, or None if the norm must be a launch of its own."""
    from ..gemm import config, cuda  # Triton is slow to import, and only Linux has it
    from ..gemm.fp8.cuda import Product

    if x.dtype != torch.bfloat16 or len(x) > config.NORMED_ROWS or getattr(weight, "columns", None) is not None:
        return None
    epilogue = Epilogue(activation, activation is not None)
    if isinstance(weight, IntWeight):
        plan = cuda.Plan(x, weight, bias, None, None, epilogue, x.dtype, eps)
        return lambda x, weight, bias, gains: plan(x, weight, bias, None, None, gains)
    shape = len(x), weight.shape[0] >> epilogue.gated
    product = Product(x, weight, shape, x.dtype, epilogue, bias=bias, flat=True, eps=eps)
    return lambda x, weight, bias, gains: product(x, gains, weight.data, weight.scales, None, bias, None, None)


def _plan_experts(x: torch.Tensor, experts: Experts, ids: torch.Tensor, shares: torch.Tensor) -> Any:
    from ..moe.cuda import Layer

    return Layer(x, experts.gate_up, experts.down, ids, shares, experts.activation, "auto", residual=x)


_normed, _experts = Plans(_plan_normed), Plans(_plan_experts)


def project(
    x: torch.Tensor, parts: tuple[Affine, ...], norm: Norm | None = None, activation: str | None = None,
    residual: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """norm(x) through the `parts`, side by side. With an activation, the first half of that gates the second."""
    (weight, bias), gated = parts[0], activation is not None
    # Off the GPU, the fast products have no epilogue.
    fused = len(parts) == 1 and x.is_cuda and not isinstance(weight, torch.Tensor)
    if norm is not None:
        if fused and not isinstance(weight, torch.Tensor) and not norm.offset:
            key = kinds((x, bias)), weight.kind, activation, norm.eps
            if (plan := _normed.find(key, x, weight, bias, activation, norm.eps)) is not None:
                return plan(x, weight, bias, norm.gains)
        x = normalize(x, norm)
    if fused:
        return linear(x, weight, bias, activation=activation, gated=gated, residual=residual)  # type: ignore[arg-type]
    ys = [F.linear(x, w, bias) if isinstance(w, torch.Tensor) else linear(x, w, bias) for w, bias in parts]
    if gated:
        gate, up = ys if len(ys) == 2 else ys[0].chunk(2, 1)
        return ACTIVATIONS[activation](gate) * up
    y = ys[0] if len(ys) == 1 else torch.cat(ys, 1)
    return y if residual is None else y.add_(residual)


def add_experts(hidden: torch.Tensor, norm: Norm, experts: Experts) -> torch.Tensor:
    """hidden + experts(norm(hidden))"""
    router, gate_up, down, activation = experts
    x, ids, shares = route(hidden, norm, router)
    if not x.is_cuda:
        return hidden + moe(x, gate_up, down, ids, shares, activation=activation)
    key = kinds((x, ids)), gate_up.kind, down.kind, activation
    return _experts.find(key, x, experts, ids, shares)(x, gate_up, down, ids, shares, hidden)

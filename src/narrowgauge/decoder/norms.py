"""RMSNorm and routing, for dense matrices whose rows are whole vectors of 8."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..runtime.plans import Plans, kinds

Optional = torch.Tensor | None
Pair = tuple[torch.Tensor, torch.Tensor]
MOST_EXPERTS = 1024
FUSED_LOGITS = 2048  # of a router; beyond so many, a block for each is slower than a matrix product


class Norm(NamedTuple):
    gains: torch.Tensor
    eps: float
    offset: float = 0.0  # added to the gains


class Router(NamedTuple):
    weight: torch.Tensor
    top_k: int
    renormalizes: bool


def _plan(name: str, *arguments: Any) -> Any:
    from . import norm_launches  # Triton is slow to import, and only Linux has it

    return getattr(norm_launches, name)(*arguments)


_plans = Plans(_plan)


def _launch(name: str, tensors: tuple[Optional, ...], *options: Any) -> Any:
    return _plans.find((name, kinds(tensors), options), name, *tensors, *options)(*tensors)


def _plainly(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    gains = norm.gains.float() + norm.offset if norm.offset else norm.gains.float()
    return F.rms_norm(x.float(), x.shape[-1:], gains, norm.eps).to(x.dtype)


def normalize(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if not x.is_cuda:
        return _plainly(x, norm)
    return _launch("Normalize", (x, None, None, norm.gains, None), None, norm[1:])[0]


def add_and_normalize(y: torch.Tensor, after: Norm, residual: torch.Tensor, norm: Norm) -> Pair:
    """The norm of residual + after(y), and that sum."""
    if not y.is_cuda:
        total = residual + _plainly(y, after)
        return _plainly(total, norm), total
    return _launch("Normalize", (y, after.gains, residual, norm.gains, None), after[1:], norm[1:])[:2]


def normalize_heads(x: torch.Tensor, split: int, first: Norm, second: Norm) -> None:
    """`[tokens, heads, dim]` in place. Heads before the `split` take the first norm, which has the second's eps."""
    if x.is_cuda:
        _launch("NormalizeHeads", (x, first.gains, second.gains), first[1:], split)
    else:
        x[:, :split], x[:, split:] = _plainly(x[:, :split], first), _plainly(x[:, split:], second)


def route(hidden: torch.Tensor, norm: Norm, router: Router) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The normalised tokens, their best experts, and those experts' fp32 shares."""
    if hidden.is_cuda and len(hidden) * len(router.weight) <= FUSED_LOGITS:
        x, _, logits = _launch("Normalize", (hidden, None, None, norm.gains, router.weight), None, norm[1:])
    else:
        x = normalize(hidden, norm)
        logits = F.linear(x, router.weight)
    if x.is_cuda:
        return x, *_launch("ChooseExperts", (logits,), *router[1:])
    shares, ids = logits.float().softmax(1).topk(router.top_k)
    return x, ids, shares / shares.sum(1, keepdim=True) if router.renormalizes else shares

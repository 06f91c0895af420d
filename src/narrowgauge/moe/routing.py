"""`permute` and `combine`. Each one's gradient is the other's kernel, so both are deterministic."""

from typing import Any

import torch

from ..formats.routed import Routed
from ..runtime.plans import Plans, kinds
from . import checks, reference
from .checks import Routing
from .reference import as_matrix

Optional = torch.Tensor | None


def _plan(name: str, *arguments: Any) -> Any:
    from . import launches  # Triton is slow to import, and only Linux has it

    return getattr(launches, name)(*arguments, arguments[0].device.index)


_plans = Plans(_plan)


@torch.library.custom_op("narrowgauge::sort_slots", mutates_args=())
def sort(ids: torch.Tensor, experts: int) -> torch.Tensor:
    if not ids.is_cuda or not ids.numel():
        return reference.sort(ids, experts)
    return _plans.find(("Sort", ids.numel(), ids.dtype, ids.device, experts), "Sort", ids, experts)(ids)


@sort.register_fake
def _(ids: torch.Tensor, experts: int) -> torch.Tensor:
    return ids.new_empty(Routed(experts, ids.numel()).size, dtype=torch.int32)


@torch.library.custom_op("narrowgauge::spread", mutates_args=())
def spread(
    x: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, weights: Optional, y: Optional
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `kernels.spread`. `rows` are for the gradient, which only x has."""
    tensors = x, slots, weights, y
    if not x.is_cuda or not x.numel():
        return reference.spread(*tensors)
    return _plans.find(("Spread", kinds(tensors)), "Spread", *tensors)(*tensors)


@spread.register_fake
def _(x: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, weights: Optional, y: Optional) -> Any:
    return x.new_empty(slots.shape[0], x.shape[1]), x.new_empty(0 if y is None else slots.shape[0], dtype=torch.float32)


@torch.library.custom_op("narrowgauge::combine", mutates_args=())
def weighted_sum(y: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, weights: Optional) -> torch.Tensor:
    if not y.is_cuda or not y.numel():
        return reference.weighted_sum(y, rows, weights)
    return _plans.find(("Combine", kinds((y, rows, weights))), "Combine", y, rows, weights)(y, rows, weights)


@weighted_sum.register_fake
def _(y: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, weights: Optional) -> torch.Tensor:
    return y.new_empty(rows.shape[0], y.shape[1])


def by_slot(dots: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """From a value for each row."""
    return dots[rows].masked_fill(rows < 0, 0)


def _save_for_spread(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.alone = inputs[3] is None and inputs[4] is None


def _spread_backward(ctx: Any, upstream: torch.Tensor, _: Any) -> tuple[Optional, ...]:
    if not ctx.alone:
        raise NotImplementedError("combine has no second derivative")
    return weighted_sum(upstream, *ctx.saved_tensors), None, None, None, None


def _save_for_sum(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    y, slots, rows, weights = inputs
    ctx.save_for_backward(slots, rows, weights, y if weights is not None and weights.requires_grad else None)


def _sum_backward(ctx: Any, upstream: torch.Tensor) -> tuple[Optional, ...]:
    _, rows, weights, y = saved = ctx.saved_tensors
    for_y, dots = spread(upstream, *saved)
    return for_y, None, None, None if y is None else by_slot(dots, rows).to(weights.dtype)


spread.register_autograd(_spread_backward, setup_context=_save_for_spread)
weighted_sum.register_autograd(_sum_backward, setup_context=_save_for_sum)


def permute(x: torch.Tensor, expert_ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, Routing]:
    """A copy of each token for each of its experts, sorted by expert and then by token, and how they were sorted.

    Args:
        x: `[..., in]`.
        expert_ids: `[..., top_k]`, int32 or int64. Ids that are not from 0 to `experts` - 1 get no row.
        experts: How many there are.

    Returns:
        `[tokens * top_k, in]`, which is zero past the sum of the splits, and the `Routing` that has those `splits`.
    """
    experts = checks.check_permute(x, expert_ids, experts)
    routing = Routing.of(sort(expert_ids, experts), expert_ids, experts)
    return spread(as_matrix(x), routing.slots, as_matrix(routing.rows), None, None)[0], routing


def combine(y: torch.Tensor, routing: Routing, expert_weights: Optional = None) -> torch.Tensor:
    """Each token's sum over its rows of y, in fp32 and in a fixed order.

    Args:
        y: `[tokens * top_k, out]`, in the order that `permute` gave.
        routing: From `permute`.
        expert_weights: `[..., top_k]`. The default is ones.
    """
    checks.check_combine(y, routing, expert_weights)
    weights = None if expert_weights is None else as_matrix(expert_weights)
    total = weighted_sum(y, routing.slots, as_matrix(routing.rows), weights)
    return total.view(*routing.rows.shape[:-1], y.shape[1])

"""`moe`, and its custom ops. Checks and launch decisions are made once for each kind of call."""

from functools import partial
from typing import Any

import torch

from ..gemm.checks import Weight, check_kernel_dtype, check_out
from ..gemm.ops import flatten_weight, unflatten_weight
from ..runtime.plans import Plan, Plans, kinds
from ..runtime.tracing import needs_dispatcher
from . import checks, gradient, reference
from .reference import as_matrix

Optional = torch.Tensor | None


def _plan(
    x: torch.Tensor,
    gate_up: Weight,
    down: Weight,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: str | None,
    inputs: str,
) -> Plan:
    checks.check_moe(x, gate_up, down, ids, weights, activation, inputs, None)
    check_kernel_dtype(x)
    if x.is_meta or not x.numel():
        return lambda x, *_: x.new_empty(x.shape)
    if not x.is_cuda:
        return partial(reference.moe, activation=activation, inputs=inputs)
    if x.ndim != 2:
        return lambda x, gate_up, down, ids, weights: _run(
            as_matrix(x), gate_up, down, as_matrix(ids), as_matrix(weights), activation, inputs
        ).view(x.shape)
    from .cuda import Layer  # Triton is slow to import, and only Linux has it

    return Layer(x, gate_up, down, ids, weights, activation, inputs)


_plans = Plans(_plan)


def _run(
    x: torch.Tensor,
    gate_up: Weight,
    down: Weight,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: str | None,
    inputs: str,
) -> torch.Tensor:
    key = kinds((x, ids, weights)), gate_up.kind, down.kind, activation, inputs
    return _plans.find(key, x, gate_up, down, ids, weights, activation, inputs)(x, gate_up, down, ids, weights)


def _weights(planes: list[Optional], first: list[int], second: list[int]) -> tuple[Weight, Weight]:
    return unflatten_weight(*planes[:4], first), unflatten_weight(*planes[4:], second)  # type: ignore[arg-type, call-arg]


@torch.library.custom_op("narrowgauge::moe", mutates_args=())
def _moe(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, planes: list[Optional], first: list[int],
    second: list[int], activation: str | None, inputs: str,
) -> torch.Tensor:  # fmt: skip
    return _run(x, *_weights(planes, first, second), ids, weights, activation, inputs)


@_moe.register_fake
def _(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("narrowgauge::moe_gradients", mutates_args=())
def _gradients(
    upstream: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, planes: list[Optional],
    first: list[int], second: list[int], activation: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    return gradient.gradients(upstream, x, *_weights(planes, first, second), ids, weights, activation)


@_gradients.register_fake
def _(upstream: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *arguments: Any) -> Any:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.options = inputs[4:7]
    ctx.save_for_backward(*inputs[:3], *inputs[3])


def _backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    x, ids, weights, *planes = ctx.saved_tensors
    for_x, for_weights = _gradients(upstream, x, ids, weights, planes, *ctx.options)
    # PyTorch takes a list with a None in it for one argument that is no tensor.
    for_planes = None if any(plane is None for plane in planes) else [None] * len(planes)
    return for_x, None, for_weights, for_planes, None, None, None, None


_moe.register_autograd(_backward, setup_context=_save)


def moe(
    x: torch.Tensor, gate_up: Weight, down: Weight, expert_ids: torch.Tensor, expert_weights: torch.Tensor, *,
    activation: str | None = "silu", inputs: str = "auto", out: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """Each token's weighted sum, over its experts, of (activation(x @ gate.T) * (x @ up.T)) @ down.T.

    Args:
        x: `[..., hidden]`, fp16 or bf16. Off the GPU, fp32 too.
        gate_up: `[experts, 2 * inner, hidden]`, with each expert's gate rows and then its up rows.
        down: `[experts, hidden, inner]`.
        expert_ids: `[..., top_k]`, int32 or int64. Ids that are not from 0 to experts - 1 add nothing.
        expert_weights: `[..., top_k]`.
        activation: As for `linear`.
        inputs: With FP8 experts, "fp8" quantises each product's input in blocks of 1 x 128, and "16bit" does not.
            "auto" does so on Hopper, if there are more than 32 ids for each expert.
        out: Where to put the result.
    """
    checks.check_weights(gate_up, down)
    checks.check_tensors(x=x, expert_ids=expert_ids, expert_weights=expert_weights)
    differentiable = torch.is_grad_enabled() and (x.requires_grad or expert_weights.requires_grad)
    direct = not differentiable and not needs_dispatcher(x, expert_ids, expert_weights)
    if out is not None or not direct:  # a plan checks the rest, once
        checks.check_moe(x, gate_up, down, expert_ids, expert_weights, activation, inputs, out)
        check_out(out, differentiable)
    if direct:
        result = _run(x, gate_up, down, expert_ids, expert_weights, activation, inputs)
    else:
        *first, first_form = flatten_weight(gate_up)
        *second, second_form = flatten_weight(down)
        matrices = as_matrix(x), as_matrix(expert_ids), as_matrix(expert_weights)
        result = _moe(*matrices, first + second, first_form, second_form, activation, inputs).view(x.shape)
    return result if out is None else out.copy_(result)

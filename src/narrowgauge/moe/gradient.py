"""The backward pass of `moe`. It keeps nothing from the forward pass, and expands each weight while it needs it."""

import torch

from ..formats.fp8_format import float_scales, spread
from ..formats.fp8_tensor import FP8Tensor
from ..gemm.checks import Weight
from ..gemm.dense_groups import multiply_groups
from ..gemm.epilogue import ACTIVATIONS, SLOPES
from ..gemm.slabs import apply_by_group
from . import routing


def _dense(weight: Weight) -> torch.Tensor:
    """bf16 on a GPU, with no fp32 copy on the way."""
    if weight.device.type != "cuda":
        return weight.dequantize()
    if isinstance(weight, FP8Tensor):
        values = weight.data.to(torch.bfloat16, memory_format=torch.contiguous_format)
        scales = spread(float_scales(weight.scales), (weight.block[0], None), weight.shape)
        by_row = scales.expand(*weight.shape[:2], -1).flatten(0, 1)
        apply_by_group(torch.Tensor.mul_, values.flatten(0, 1), by_row, weight.block[1])
        return values
    from ..gemm.cuda import dequantize

    with torch.cuda.device(weight.device):
        stored = dequantize(weight, torch.bfloat16)
    return weight.in_input_order(stored[..., : weight.form.width])


def gradients(
    upstream: torch.Tensor, x: torch.Tensor, gate_up: Weight, down: Weight, ids: torch.Tensor, weights: torch.Tensor,
    activation: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """For x and for the routing weights."""
    rows, (splits, slots, places) = routing.permute(x, ids, down.shape[0])
    for_inner = multiply_groups(routing.spread(upstream, slots, places, None, None)[0], _dense(down), splits, False)
    first = _dense(gate_up)
    gate, up = multiply_groups(rows, first, splits, True).float().chunk(2, 1)
    opened = ACTIVATIONS[activation](gate)
    for_weights = routing.by_slot((for_inner * opened * up).sum(1), places)
    for_sums = torch.cat([SLOPES[activation](for_inner * up, gate), for_inner * opened], 1)
    for_x = routing.weighted_sum(multiply_groups(for_sums, first, splits, False), slots, places, weights)
    return for_x.to(x.dtype), for_weights.to(weights.dtype)

"""The two passes of `GroupedLinear`, as custom ops. A weight is quantised by the pass that needs it, and not kept."""

from collections.abc import Sequence
from typing import Any

import torch

from ..formats.fp8_format import BLOCK
from ..formats.fp8_tensor import FP8Tensor
from ..formats.split_tensor import ROWS, Layout, SplitTensor, coarsened
from ..formats.splits import bounded_on_device, check_list
from ..gemm.dense_groups import multiply_groups, outer_groups, real_rows
from ..gemm.fp8 import dispatch
from ..quantize.split import api as quantizer
from ..quantize.split.reference import Options
from ..runtime.tracing import needs_dispatcher

Optional = torch.Tensor | None
TILES, CODES = (BLOCK, BLOCK), torch.float8_e4m3fn


def _in_tiles(weight: torch.Tensor, frozen: Optional, transposed: bool, beside: bool = False) -> FP8Tensor:
    """`frozen` is the memory of that copy, if it has been made."""
    if frozen is None:
        copies = quantizer.run(weight, None, Options(not transposed, transposed, TILES, beside=beside))
    else:
        copies = SplitTensor(Layout(tuple(weight.shape), len(weight), TILES, CODES), (frozen, frozen))
    return coarsened(copies.whole(transposed), TILES)


def _columns(rows: int, weight: torch.Tensor) -> Layout:
    return Layout((rows, weight.shape[2]), weight.shape[0], ROWS, CODES)


def forward(
    x: torch.Tensor, weight: torch.Tensor, bias: Optional, counts: Optional, listed: list[int] | None, frozen: Optional,
    fp8: bool, keeps_columns: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
    """The result, the counts within bounds, and the memory of x's column-wise copy, if it `keeps_columns`."""
    nothing = x.new_empty(0, dtype=torch.uint8)
    if fp8:
        q = quantizer.run(x, listed if counts is None else counts, Options(True, keeps_columns))
        splits, b = q.splits.clone(), _in_tiles(weight, frozen, False)
        y = dispatch.grouped_matmul(q.whole(False), b, splits, x.dtype, True, None, bias)
        return y, splits, nothing if q.memory[1] is None else q.memory[1]
    splits = (
        _on_device(check_list(listed or [], len(weight), x.shape), x.device)
        if counts is None
        else bounded_on_device(counts, len(x))
    )
    y = multiply_groups(x.bfloat16(), weight.bfloat16(), splits, True)
    if bias is not None:
        owners = torch.searchsorted(
            splits.cumsum(0)[:-1].contiguous(), torch.arange(len(x), device=x.device), right=True
        )
        y = y + bias[owners].masked_fill_(~real_rows(x, splits), 0)
    return y.to(x.dtype).contiguous(), splits, nothing


def _on_device(listed: Sequence[int], device: torch.device) -> torch.Tensor:
    if device.type != "cuda":
        return torch.tensor(listed, dtype=torch.int32, device=device)
    from ..device.upload import upload

    with torch.cuda.device(device):
        return upload(listed, device.index)[: len(listed)]


_forward_op = torch.library.custom_op("narrowgauge::grouped_linear", forward, mutates_args=())


@_forward_op.register_fake
def _(x: torch.Tensor, weight: torch.Tensor, *arguments: Any) -> Any:
    kept = _columns(x.shape[0], weight).nbytes(True) if arguments[-2] and arguments[-1] else 0
    splits = x.new_empty(weight.shape[0], dtype=torch.int32)
    return x.new_empty(x.shape[0], weight.shape[1]), splits, x.new_empty(kept, dtype=torch.uint8)


def backward(
    upstream: torch.Tensor, weight: torch.Tensor, splits: torch.Tensor, kept: torch.Tensor, frozen: Optional, fp8: bool,
    for_x: bool, for_weight: Optional, accumulate: bool,
) -> torch.Tensor:  # fmt: skip
    """The gradient `for_x` if it is wanted, or else no rows. `kept` is x, or its column-wise copy."""
    result = upstream.new_empty(0, weight.shape[2])
    if fp8:
        dy = quantizer.run(upstream, splits, Options(for_x, for_weight is not None))
        # The weight's gradient leaves memory's bandwidth unused, so the weight is quantised meanwhile.
        beside = for_x and for_weight is not None and frozen is None and upstream.numel() > 0
        if for_weight is not None:
            x = SplitTensor(_columns(len(upstream), weight), (None, kept))
            dispatch.weight_gradient(dy, x, for_weight.dtype, accumulate, for_weight, beside)
        if for_x:
            b = _in_tiles(weight, frozen, True, beside)
            result = dispatch.grouped_matmul(dy.whole(False), b, splits, upstream.dtype, True, None)
        return result
    if for_weight is not None:
        sums = outer_groups(upstream.bfloat16(), kept.bfloat16(), splits)
        (for_weight.add_ if accumulate else for_weight.copy_)(sums)
    if for_x:
        result = multiply_groups(upstream.bfloat16(), weight.bfloat16(), splits, False).to(upstream.dtype).contiguous()
    return result


_backward_op = torch.library.custom_op("narrowgauge::grouped_linear_backward", backward, mutates_args=("for_weight",))


@_backward_op.register_fake
def _(upstream: torch.Tensor, weight: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return upstream.new_empty(upstream.shape[0] if arguments[4] else 0, weight.shape[2])


@torch.library.custom_op("narrowgauge::sum_groups", mutates_args=())
def sum_groups(rows: torch.Tensor, splits: torch.Tensor) -> torch.Tensor:
    """In fp32, and in a fixed order."""
    if not rows.numel():
        return rows.new_zeros(len(splits), rows.shape[1], dtype=torch.float32)
    return torch.segment_reduce(rows.float(), "sum", lengths=splits.long(), unsafe=True)


@sum_groups.register_fake
def _(rows: torch.Tensor, splits: torch.Tensor) -> torch.Tensor:
    return rows.new_empty(splits.shape[0], rows.shape[1], dtype=torch.float32)


def _is_wanted(node: Any) -> bool:
    """A backward pass may be asked for some gradients only, and then must not add the weight's to a buffer."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # it refuses a leaf that autograd.grad was asked for
        return True


class GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Optional, counts: Optional, listed: list[int] | None,
        frozen: Optional, frozen_transposed: Optional, buffer: Optional, fp8: bool, trains: bool,
    ) -> torch.Tensor:  # fmt: skip
        run = _forward_op if needs_dispatcher(x, weight, bias, counts) else forward
        y, splits, columns = run(x, weight, bias, counts, listed, frozen, fp8, trains)
        ctx.save_for_backward(weight, splits, x if trains and not fp8 else columns)
        # These two are not saved, as the buffer changes meanwhile, and a checkpoint may be recomputed after a thaw.
        ctx.frozen, ctx.buffer, ctx.fp8 = frozen_transposed, buffer, fp8
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Optional, ...]:
        (weight, splits, kept), (for_x, trains, for_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        result, target, accumulate = None, None, ctx.buffer is not None
        trains = trains and (torch.compiler.is_compiling() or _is_wanted(ctx.next_functions[1][0]))
        if trains:
            target = ctx.buffer if accumulate else weight.new_empty(weight.shape)
        if for_x or trains:
            run = _backward_op if needs_dispatcher(upstream, weight) else backward
            result = run(upstream, weight, splits, kept, ctx.frozen, ctx.fp8, for_x, target, accumulate)
        sums = sum_groups(upstream, splits) if for_bias else None
        return result if for_x else None, None if accumulate else target, sums, *[None] * 7

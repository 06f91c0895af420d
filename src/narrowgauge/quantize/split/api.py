"""`split_quantize`. Checks and launch decisions are made once for each kind of call."""

from collections.abc import Sequence
from typing import Any

import torch

from ...formats import splits as counting
from ...formats.fp8_format import BLOCK
from ...formats.split_tensor import Layout, SplitTensor
from ...formats.splits import Splits
from ...runtime.plans import Plan, Plans, kinds
from ...runtime.tracing import needs_dispatcher
from . import reference
from .reference import Options, Rows

Optional = torch.Tensor | None


def _plan(x: torch.Tensor, counts: Optional, experts: int | None, options: Options) -> Plan:
    layout = reference.check(x, counts, experts, options)
    if x.is_meta or not x.shape[-2] or not layout.experts:
        return lambda x, _, listed: SplitTensor(layout, reference.blank(layout, options, x), listed)
    if x.is_cuda and x.numel():
        from . import cuda  # Triton is slow to import, and only Linux has it

        if cuda.serves(x):
            return cuda.Split(x, counts, experts is not None, layout, options, x.device.index)

    def plain(x: torch.Tensor, counts: Optional, listed: list[int] | None) -> SplitTensor:
        bounded = counting.bounded(listed if counts is None else counts, x.shape)
        return SplitTensor(layout, reference.quantize(x, bounded, layout, options), listed)

    return plain


def _plan_separate(tensors: Sequence[torch.Tensor], rows: int, options: Options) -> Plan:
    """For dense tensors that start on 16 bytes."""
    first = tensors[0]
    if first.is_cuda and rows * first.shape[1]:
        from . import cuda

        if cuda.serves(first):
            like = torch.empty(rows, first.shape[1], dtype=first.dtype, device="meta")
            layout = reference.check(like, None, len(tensors), options)
            return cuda.Split(like, None, True, layout, options, first.device.index, separate=True)
    return lambda tensors, _, listed: run(torch.cat(tensors), listed, options)


_plans, _separate_plans = Plans(_plan), Plans(_plan_separate)


def run(x: Rows, splits: Splits | None, options: Options) -> SplitTensor:
    if isinstance(x, torch.Tensor):
        counts, listed = counting.take(splits, x.shape)
        experts = None if listed is None else len(listed)
        return _plans.find((kinds((x, counts)), experts, options), x, counts, experts, options)(x, counts, listed)
    dense = torch.contiguous_format
    x = [t if t.is_contiguous() and not t.data_ptr() & 15 else t.clone(memory_format=dense) for t in x]
    heights = [tensor.shape[0] for tensor in x]
    shape = sum(heights), x[0].shape[1]
    plan = _separate_plans.find((shape, len(x), x[0].dtype, x[0].device, options), x, shape[0], options)
    return plan(x, None, counting.check_list(heights, None, shape))


@torch.library.custom_op("narrowgauge::split_quantize", mutates_args=())
def _op(
    x: list[torch.Tensor], counts: Optional, listed: list[int] | None, rowwise: bool, columnwise: bool,
    block: list[int] | None, dtype: torch.dtype, power_of_two: bool, amax_floor: float,
) -> list[torch.Tensor]:  # fmt: skip
    options = Options(rowwise, columnwise, block and tuple(block), dtype, power_of_two, amax_floor)
    result = run(x if len(x) > 1 else x[0], listed if counts is None else counts, options)
    return [memory for memory in result.memory if memory is not None]


def _layout(x: Sequence[torch.Tensor], counts: Optional, listed: Sequence[int] | None, options: Options) -> Layout:
    like = x[0] if len(x) == 1 else x[0].new_empty(sum([tensor.shape[0] for tensor in x]), x[0].shape[1])
    return reference.check(like, counts, None if listed is None else len(listed), options)


@_op.register_fake
def _(x: list[torch.Tensor], counts: Optional, listed: list[int] | None, *given: Any) -> list[torch.Tensor]:
    memory = reference.blank(_layout(x, counts, listed, Options(*given)), Options(*given), x[0])
    return [copy for copy in memory if copy is not None]


def split_quantize(
    x: Rows, splits: Splits | None = None, *, rowwise: bool = True, columnwise: bool = True,
    block: Sequence[int] | None = (1, BLOCK), dtype: torch.dtype = torch.float8_e4m3fn, power_of_two: bool = True,
    amax_floor: float = 0.0,
) -> SplitTensor:  # fmt: skip
    """Round each expert's rows to FP8, as they are and transposed, with blocks that restart at each expert.

    Args:
        x: `[rows, in]` sorted by expert, `[experts, capacity, in]`, or a list with a matrix for each expert.
        splits: Each expert's row count: a list, or an integer tensor on the device, which the host never reads.
        rowwise: Make the `[rows, in]` copy.
        columnwise: Make the `[in, rows]` copy.
        block: Of each copy: (1, 128), (128, 128), or None for one scale for each expert.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        power_of_two: Round the scales up to powers of two.
        amax_floor: No block's largest magnitude counts as less than this.
    """
    options = Options(
        rowwise, columnwise, tuple(block) if type(block) is list else block, dtype, power_of_two, amax_floor
    )
    if not isinstance(x, torch.Tensor):
        reference.check_separate(x, splits)
    tensors, counts = [x] if isinstance(x, torch.Tensor) else x, splits if isinstance(splits, torch.Tensor) else None
    if not needs_dispatcher(*tensors, counts):
        return run(x, splits, options)
    listed = counting.take(splits, x.shape)[1] if isinstance(x, torch.Tensor) else [t.shape[0] for t in x]
    layout = _layout(tensors, counts, listed, options)
    sizes = None if layout.block[0] is None else list(layout.block)
    flags = bool(rowwise), bool(columnwise), sizes, dtype, bool(power_of_two), float(amax_floor)
    made = _op([tensor.detach() for tensor in tensors], counts, None if listed is None else list(listed), *flags)
    return SplitTensor(layout, (made[0] if rowwise else None, made[-1] if columnwise else None), listed)

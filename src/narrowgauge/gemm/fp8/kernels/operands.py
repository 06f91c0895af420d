"""An operand as the kernels see it, and what both do with it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.arguments import Target
from ....device.views import cell, moved, prefetch_bytes


class Operand(NamedTuple):
    codes: Any  # bytes, [group, row]
    scales: Any  # [group, row block, column block]
    shift: Any  # from a row to its block
    height: Any
    grouped: Any  # 1, or 0 if all groups share it
    gather: Any


@gluon.jit
def scale_pointers(operand: Operand, group: gl.tensor, rows: gl.tensor, blocks: gl.tensor) -> gl.tensor:
    """For `rows` of the scales."""
    start = moved(cell(operand.scales, (group,)), blocks, operand.scales.strides[2])
    return moved(start, rows, operand.scales.strides[1])


@gluon.jit
def prefetch_rows(
    w: Operand, group: gl.tensor, rows: gl.tensor, real: gl.tensor, first: gl.tensor, end: gl.tensor
) -> None:
    """Columns from `first` into L2, which is safe whoever wrote them."""
    nbytes = (end - first) & -16
    prefetch_bytes(cell(w.codes, (group, rows)) + first, nbytes, real & (nbytes > 0))


@gluon.jit
def target_of_group(target: Target, group: gl.tensor, stride: gl.tensor) -> Target:
    """A residual has groups only where it is the result itself. A bias then has a row for each."""
    out, out_stride, bias, bias_stride, residual, residual_stride, scales, half, height = target
    offset = group.to(gl.int64) * stride
    bias += group.to(gl.int64) * bias_stride
    return Target(out + offset, out_stride, bias, bias_stride, residual + offset, residual_stride, scales, half, height)

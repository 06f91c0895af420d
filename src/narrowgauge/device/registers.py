"""Reshaping that only renames a thread's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _with_halves(shape: list[int], axis: int) -> list[int]:
    return [*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :]]


@gluon.constexpr_function
def _moved_last(rank: int, axis: int) -> list[int]:
    return [*range(axis), *range(axis + 1, rank), axis]


@gluon.constexpr_function
def _with_last(shape: list[int], size: int) -> list[int]:
    return [*shape, size]


@gluon.jit
def cut(values: gl.tensor, PARTS: gl.constexpr, AXIS: gl.constexpr) -> gl.tuple:
    """Equal consecutive parts along an axis. Each thread must hold its share of every part."""
    if PARTS == 1:
        return (values,)
    else:
        halved = values.reshape(_with_halves(values.shape, AXIS))
        first, second = gl.split(halved.permute(_moved_last(len(values.shape) + 1, AXIS).value))
        return cut(first, PARTS // 2, AXIS) + cut(second, PARTS // 2, AXIS)


@gluon.jit
def stack(parts: gl.tuple) -> gl.tensor:
    """Along a new last axis. Their number is a power of two, from 2 up."""
    if len(parts) == 2:
        return gl.join(parts[0], parts[1])
    else:
        return gl.join(stack(parts[::2]), stack(parts[1::2])).reshape(_with_last(parts[0].shape, len(parts)))


@gluon.jit
def join_columns(parts: gl.tuple) -> gl.tensor:
    """The reverse of cutting a matrix along its columns."""
    return stack(parts).permute(0, 2, 1).reshape([parts[0].shape[0], len(parts) * parts[0].shape[1]])


@gluon.jit
def open_pairs(doubled: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """16-bit values from words that each stand twice, in neighbouring registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [doubled], DTYPE.value, True, 2)

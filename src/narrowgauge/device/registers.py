"""Reshaping that only renames a thread's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _with_halves(shape: list[int], axis: int) -> list[int]:
    return [*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :]]


@gluon.constexpr_function
def _moved_last(rank: int, axis: int) -> list[int]:
    return [*range(axis), *range(axis + 1, rank), axis]


@gluon.jit
def cut(values: gl.tensor, PARTS: gl.constexpr, AXIS: gl.constexpr) -> gl.tuple:
    """Equal consecutive parts along an axis. Each thread must hold its share of every part."""
    if PARTS == 1:
        return (values,)
    else:
        halved = values.reshape(_with_halves(values.shape, AXIS))
        first, second = gl.split(halved.permute(_moved_last(len(values.shape) + 1, AXIS).value))
        return cut(first, PARTS // 2, AXIS) + cut(second, PARTS // 2, AXIS)

"""Indexing strided tensors, and bounding the indices that were read from one."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .arguments import Matrix, View
from .ptx import unhoisted


@gluon.jit
def cell(view: View, indices: gl.tuple) -> gl.tensor:
    """Axes that are left out are at 0."""
    pointer = view.start
    for axis in gl.static_range(len(indices)):
        pointer += gl.to_tensor(indices[axis]).to(gl.int64) * view.strides[axis]
    return pointer


@gluon.jit
def matrix_of(first: Matrix, index: gl.tensor) -> Matrix:
    """Among matrices that follow one another."""
    return Matrix(first.start + index.to(gl.int64) * first.height * first.stride, *first[1:])


@gluon.jit
def moved(pointer: gl.tensor, index: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """pointer + index * stride in one instruction, for hot loops. Gluon then knows nothing of its alignment."""
    if stride.dtype == gl.int64 or index.dtype == gl.int64:
        return pointer + index.to(gl.int64) * stride
    else:
        BYTES: gl.constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
        operands = [index, stride * BYTES, pointer]
        address = gl.inline_asm_elementwise("mad.wide.s32 $0, $1, $2, $3;", "=l,r,r,l", operands, gl.int64, True, 1)
        return address.to(pointer.dtype)


@gluon.jit
def own_strides(view: View) -> View:
    """For a specialised warp's loop. What it shares with other partitions is spilled, and loaded at each use."""
    if len(view):
        strides: gl.tuple = ()
        for axis in gl.static_range(len(view.strides)):
            stride = view.strides[axis]
            strides += (unhoisted(stride) if stride.dtype == gl.int32 else stride,)
        return View(view.start, strides)
    else:
        return view


@gluon.jit
def below(index: gl.tensor, end: gl.tensor) -> gl.tensor:
    """0 <= index < end, for an end that is not negative."""
    UNSIGNED: gl.constexpr = gl.uint64 if index.dtype == gl.int64 else gl.uint32
    return index.to(UNSIGNED) < gl.to_tensor(end).to(UNSIGNED)


@gluon.constexpr_function
def _along(layout: gl.constexpr, axis: int) -> gl.SliceLayout:
    first, second = (other for other in (0, 1, 2) if other != axis)
    return gl.SliceLayout(first, gl.SliceLayout(second, layout))


@gluon.jit
def axis(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 to SIZE - 1 along one of a tensor's three axes."""
    index = gl.arange(0, SIZE, _along(LAYOUT, AXIS))
    if AXIS == 0:
        return index[:, None][:, :, None]
    elif AXIS == 1:
        return index[None, :][:, :, None]
    else:
        return index[None, :][:, None, :]


@gluon.jit
def axis_beside(other: gl.tensor, AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """In another tensor's layout."""
    LAYOUT: gl.constexpr = other.type.layout
    return axis(AXIS, SIZE, LAYOUT)


@gluon.jit
def squeezed(column: gl.tensor) -> gl.tensor:
    """Without its last axis, of one element, along which Gluon would repeat a load for each register of a vector."""
    flat = column.reshape([column.shape[0], column.shape[1]])
    return gl.convert_layout(flat, gl.SliceLayout(2, column.type.layout), assert_trivial=True)


@gluon.jit
def load_column(pointers: gl.tensor, real: gl.tensor, other: gl.tensor) -> gl.tensor:
    return gl.load(squeezed(pointers), squeezed(real), other)[:, :, None]


@gluon.jit
def store_column(pointers: gl.tensor, values: gl.tensor, real: gl.tensor) -> None:
    gl.store(squeezed(pointers), squeezed(values), squeezed(real))


@gluon.jit
def prefetch(pointers: gl.tensor, real: gl.tensor) -> None:
    """Into L2. It returns no value, so it is safe even while another kernel writes that memory."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
        "=r,l,r", [pointers, real.to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def prefetch_bytes(pointers: gl.tensor, nbytes: gl.tensor, real: gl.tensor) -> None:
    """The same for aligned runs of bytes, by the copy engine, which leaves the path of ordinary loads free."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r,r", [pointers, gl.to_tensor(nbytes), real.to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip

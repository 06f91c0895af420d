"""The kernel of `merge_attention`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.merge import absorb, as_part, cleared, empty_total
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.ptx import log2
from ...device.views import axis, cell, load_column, prefetch, store_column


@gluon.jit
def _indices(row: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """`sizes` are those of all axes but the first."""
    indices: gl.tuple = ()
    for axis_from_end in gl.static_range(len(sizes)):
        size = sizes[len(sizes) - 1 - axis_from_end].to(gl.uint32)
        indices, row = (row.to(gl.uint32) % size,) + indices, row.to(gl.uint32) // size
    return (row,) + indices


@gluon.jit
def _read_logs(tops: gl.tensor, sum_offset: gl.tuple, live: gl.tensor, log2_base: gl.tensor) -> gl.tensor:
    top = load_column(tops, live, float("inf")).to(gl.float32)
    logs = top * log2_base
    if len(sum_offset):
        logs += log2(load_column(tops + sum_offset[0], live, 1.0).to(gl.float32))
    return gl.where(gl.abs(top) == float("inf"), -float("inf"), logs)


@gluon.jit
def _prefetch_vectors(pointers: gl.tensor, real: gl.tensor) -> None:
    """Of the first element of each thread's eight."""
    SHAPE: gl.constexpr = [pointers.shape[0], pointers.shape[1], pointers.shape[2] // 8, 2, 2, 2]
    pointers, real = pointers.reshape(SHAPE), real.reshape(SHAPE)
    for _ in gl.static_range(3):
        pointers, real = gl.split(pointers)[0], gl.split(real)[0]
    prefetch(pointers, real)


@gluon.jit
def merge(
    outs: View, stats: View, out: gl.tensor, lse: gl.tensor, sizes: gl.tuple, log2_base: gl.tensor, scale: gl.tensor,
    hinted: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """The inputs are [part, rows..., channel or pair], and the results are dense. The first blocks prefetch."""
    parts, rows, width, row_sizes = sizes
    AXES: gl.constexpr = len(row_sizes) + 2
    LANES: gl.constexpr = S.channels // 8
    WARPS: gl.constexpr = [S.part_warps, S.warps // S.part_warps, 1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 32 // LANES, LANES], WARPS, [2, 1, 0])
    tile, column = _indices(gl.program_id(0), (gl.cdiv(width, S.channels),))
    row, first_channel = tile.to(gl.int32) * S.rows + axis(1, S.rows, LAYOUT), column.to(gl.int32) * S.channels
    channel, part, place = (
        first_channel + axis(2, S.channels, LAYOUT),
        axis(0, S.parts, LAYOUT),
        (0,) + _indices(row, row_sizes),
    )
    offsets = channel if S.aligned else channel.to(gl.int64) * outs.strides[AXES]
    values = cell(outs, place) + offsets + part.to(gl.int64) * outs.strides[0]
    tops = cell(stats, place) + part.to(gl.int64) * stats.strides[0]
    real = (row < rows) & (channel < width)
    if S.overlap and S.aligned and gl.program_id(0) < hinted:
        _prefetch_vectors(values, real & (part < parts))
    await_previous_kernel(S.overlap)
    admit_next_kernel(S.overlap)

    total = empty_total(S.rows, S.channels, LAYOUT)
    for first in range(0, S.parts if S.once else parts, S.parts):
        loaded = gl.load(
            values + gl.cast(first, gl.int64) * outs.strides[0],
            real & (part < parts - first),
            eviction_policy="evict_first",
        )
        live = (row < rows) & (part < parts - first)
        logs = _read_logs(tops + gl.cast(first, gl.int64) * stats.strides[0], stats.strides[AXES:], live, log2_base)
        total = absorb(total, cleared(loaded, logs), logs)
    merged, merged_logs = as_part(total, scale)
    gl.store(out + row.to(gl.int64) * width + channel, merged, real)
    store_column(lse + row, merged_logs / log2_base, (row < rows) & (first_channel == 0))

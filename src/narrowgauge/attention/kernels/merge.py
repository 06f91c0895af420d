"""The kernel of `merge_attention`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.merge import absorb, as_part, cleared, empty_total
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.ptx import log2
from ...device.views import axis, cell, load_column, prefetch, store_column


@gluon.jit
def _read_logs(stats: View, place: gl.tuple, live: gl.tensor, log2_base: gl.tensor) -> gl.tensor:
    tops = load_column(cell(stats, place), live, float("inf")).to(gl.float32)
    logs = tops * log2_base
    if len(stats.strides) > len(place):
        logs += log2(load_column(cell(stats, place) + stats.strides[4], live, 1.0).to(gl.float32))
    return gl.where(gl.abs(tops) == float("inf"), -float("inf"), logs)


@gluon.jit
def merge(
    outs: View, stats: View, out: gl.tensor, lse: gl.tensor, sizes: gl.tuple, log2_base: gl.tensor, scale: gl.tensor,
    hinted: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """The inputs are [outer, middle, inner, part, ...], and the results are dense."""
    rows, middle, inner, parts, width = sizes
    LANES: gl.constexpr = S.channels // 8
    WARPS: gl.constexpr = [S.part_warps, S.warps // S.part_warps, 1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 32 // LANES, LANES], WARPS, [2, 1, 0])
    across = gl.cdiv(width, S.channels)
    row = gl.program_id(0) // across * S.rows + axis(1, S.rows, LAYOUT)
    first_channel = gl.program_id(0) % across * S.channels
    channel, part = first_channel + axis(2, S.channels, LAYOUT), axis(0, S.parts, LAYOUT)
    place = row // inner // middle, row // inner % middle, row % inner

    if S.overlap and S.aligned:  # noqa: SIM102
        if gl.program_id(0) < hinted:
            vector = first_channel + 8 * axis(
                2, LANES, gl.BlockedLayout([1, 1, 1], [1, 32 // LANES, LANES], WARPS, [2, 1, 0])
            )
            starts = gl.convert_layout(cell(outs, place + (part,)), vector.type.layout, assert_trivial=True)
            real = gl.convert_layout((row < rows) & (part < parts), vector.type.layout, assert_trivial=True)
            prefetch(starts + vector, real & (vector < width))
    await_previous_kernel(S.overlap)
    admit_next_kernel(S.overlap)

    offsets = channel if S.aligned else channel.to(gl.int64) * outs.strides[4]
    total = empty_total(S.rows, S.channels, LAYOUT)
    for first in range(0, parts, S.parts):
        live = (row < rows) & (first + part < parts)
        values = gl.load(cell(outs, place + (first + part,)) + offsets, live & (channel < width))
        logs = _read_logs(stats, place + (first + part,), live, log2_base)
        total = absorb(total, cleared(values, logs), logs)
    merged, merged_logs = as_part(total, scale)
    gl.store(out + row.to(gl.int64) * width + channel, merged, (row < rows) & (channel < width))
    store_column(lse + row, merged_logs / log2_base, (row < rows) & (first_channel == 0))

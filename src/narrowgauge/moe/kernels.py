"""The kernels that sort tokens' choices of experts, called *slots*, and move rows to and from that order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.arguments import View
from ..device.barriers import thread_index
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.sums import running_sum
from ..device.views import below, cell


@gluon.jit
def _keys(ids: gl.tensor, first: gl.tensor, slots: gl.tensor, experts: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Of a few runs of 32 slots. Other experts' come after ours, and what is no slot after those."""
    keys: gl.tuple = ()
    for slot in gl.static_range(0, 32 * S.runs, 32):
        expert = gl.load(ids + first + slot, first + slot < slots)
        key = gl.where(below(expert, experts), expert.to(gl.int32), experts)
        keys += (gl.where(first + slot < slots, key, experts + 1),)
    return keys


@gluon.jit
def _count_lanes(chosen: gl.tensor) -> gl.tuple:
    """The `chosen` ones before this lane, and in all its warp."""
    counts = gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 all, low; setp.ne.b32 p, $2, 0; vote.sync.ballot.b32 all, p, -1;"
        "mov.u32 low, %lanemask_lt; and.b32 low, low, all; popc.b32 $0, low; popc.b32 $1, all; }",
        "=r,=r,r", [chosen.to(gl.int32)], (gl.int32, gl.int32), False, 1,
    )  # fmt: skip
    return counts[0], counts[1]


@gluon.jit
def sort(ids: gl.tensor, slots: gl.tensor, experts: gl.tensor, routing: gl.tensor, S: gl.constexpr) -> None:
    """Stable. A block finds one expert's slots, so no block waits for another. Each warp takes a span of the slots.

    `routing` gets each expert's count, each row's slot, and each slot's row. The last block has the slots of no expert.
    """
    admit_next_kernel(S.overlap)
    expert, thread, span = gl.program_id(0), thread_index(), gl.cdiv(slots, 32 * S.runs * S.warps) * 32 * S.runs
    first = thread // 32 * span + thread % 32
    before, own = gl.zeros_like(thread), gl.zeros_like(thread)
    await_previous_kernel(S.overlap)
    for offset in range(0, span, 32 * S.runs):
        keys = _keys(ids, first + offset, slots, experts, S)
        for index in gl.static_range(S.runs):
            before, own = before + (keys[index] < expert), own + (keys[index] == expert)
    own = gl.inline_asm_elementwise("redux.sync.add.s32 $0, $1, -1;", "=r,r", [own], gl.int32, False, 1)
    leaders = gl.where(thread % 32 == 0, own, 0)
    row, count = gl.sum(before) + running_sum(leaders) - own, gl.sum(leaders)
    gl.store(routing + expert, count, expert < experts)
    for offset in range(0, gl.where(count > 0, span, 0), 32 * S.runs):
        keys = _keys(ids, first + offset, slots, experts, S)
        for index in gl.static_range(S.runs):
            slot, chosen = first + offset + 32 * index, keys[index] == expert
            earlier, found = _count_lanes(chosen)
            gl.store(routing + experts + row + earlier, gl.where(expert < experts, slot, -1), chosen)
            gl.store(routing + experts + slots + slot, gl.where(expert < experts, row + earlier, -1), chosen)
            row += found


@gluon.jit
def _pointers(matrix: View, rows: gl.tensor, columns: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return cell(matrix, (rows,)) + columns if S.aligned else cell(matrix, (rows, columns))


@gluon.jit
def combine(
    y: View, rows: View, limit: gl.tensor, weights: View, residual: View, out: View, top_k: gl.tensor, width: gl.tensor,
    fresh: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """A token's weighted sum over its slots whose `rows` are below the `limit`. All but y is read early, unless
    it is `fresh`. If y is `unsorted`, its rows are the slots, and `rows` only says which count.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([8, 8], [1, 32], [1, S.warps], [1, 0])
    admit_next_kernel(S.overlap)
    across = gl.cdiv(width, 256 * S.warps)
    token, first = gl.program_id(0) // across, gl.program_id(0) % across * (256 * S.warps)
    columns = first + gl.arange(0, 256 * S.warps, gl.SliceLayout(0, LAYOUT))
    total = gl.zeros_like(columns).to(gl.float32)
    if fresh != 0:
        await_previous_kernel(S.overlap)
    if len(residual):
        total = gl.load(_pointers(residual, token, columns, S), columns < width).to(gl.float32)
    for start in range(0, top_k, 8):
        choice = start + gl.arange(0, 8, gl.SliceLayout(1, LAYOUT))
        row = gl.load(cell(rows, (token, choice)), choice < top_k, -1)
        real = below(row, limit)
        factor = gl.load(cell(weights, (token, choice)), real, 0).to(gl.float32)[:, None] if len(weights) else 1.0
        row = token * top_k + choice if S.unsorted else row
        await_previous_kernel(S.overlap)
        values = gl.load(_pointers(y, row[:, None], columns[None, :], S), real[:, None] & (columns < width)[None, :], 0)
        total += gl.sum(values.to(gl.float32) * factor, 0)
    gl.store(_pointers(out, token, columns, S), total.to(out.start.dtype.element_ty), columns < width)


@gluon.jit
def spread(
    x: View, slots: View, limit: gl.tensor, weights: View, y: View, out: View, dots: View, top_k: gl.tensor,
    width: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """Each row of `out` gets its slot's token, weighted, or else zeros. `dots` gets that token times y's row."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [S.warps, 1], [1, 0])
    admit_next_kernel(S.overlap)
    row = gl.program_id(0) * S.warps + gl.arange(0, S.warps, gl.SliceLayout(1, LAYOUT))
    await_previous_kernel(S.overlap)
    slot = gl.load(cell(slots, (row,)), row < limit, -1)
    real, token = below(slot, limit), slot // top_k
    factor = gl.load(cell(weights, (token, slot % top_k)), real, 0).to(gl.float32)[:, None] if len(weights) else 1.0
    dot = gl.zeros_like(row).to(gl.float32)
    for first in range(0, width, 1024):
        columns = first + gl.arange(0, 1024, gl.SliceLayout(0, LAYOUT))[None, :]
        wanted = real[:, None] & (columns < width)
        values = gl.load(_pointers(x, token[:, None], columns, S), wanted, 0).to(gl.float32)
        if len(y):
            dot += gl.sum(values * gl.load(_pointers(y, row[:, None], columns, S), wanted, 0).to(gl.float32), 1)
        result = (values * factor).to(out.start.dtype.element_ty)
        gl.store(_pointers(out, row[:, None], columns, S), result, (row < limit)[:, None] & (columns < width))
    if len(y):
        gl.store(cell(dots, (row,)), dot, row < limit)

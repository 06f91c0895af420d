"""RMSNorm with what stands beside it: a residual, a router, or the heads of q and k."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.arguments import View
from ..device.order import ordered
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.views import cell


@gluon.jit
def _gains(norm: gl.tuple, columns: gl.tensor, real: gl.tensor) -> gl.tensor:
    return gl.load(norm[0] + columns, real, 0).to(gl.float32) + norm[2]


@gluon.jit
def _normalized(values: gl.tensor, gains: gl.tensor, eps: gl.tensor, width: gl.tensor) -> gl.tensor:
    wide = values.to(gl.float32)
    squares = gl.sum(wide * wide, len(values.shape) - 1)
    factor = gl.rsqrt(squares / width + eps)
    return (wide * (factor[:, None] if len(values.shape) == 2 else factor) * gains).to(values.dtype)


@gluon.jit
def normalize(
    y: View, after: gl.tuple, residual: View, total: View, norm: gl.tuple, x: View, router: View, logits: View,
    experts: gl.tensor, width: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """total = residual + after(y), x = norm(total) and logits = x @ router.T. Each token and expert has a block."""
    admit_next_kernel(S.overlap)
    token, expert = gl.program_id(0) // experts, gl.program_id(0) % experts
    columns = gl.arange(0, S.padded, gl.BlockedLayout([8], [32], [S.warps], [0]))
    real = columns < width
    gains = _gains(norm, columns, real)
    if len(after):
        first_gains = _gains(after, columns, real)
    if len(router):
        direction = gl.load(cell(router, (expert,)) + columns, real, 0).to(gl.float32)
    await_previous_kernel(S.overlap)
    values = gl.load(cell(y, (token,)) + columns, real, 0)
    if len(residual):
        earlier = gl.load(cell(residual, (token,)) + columns, real, 0)
        values = _normalized(values, first_gains, after[1], width) + earlier
        gl.store(cell(total, (token,)) + columns, values, real)
    values = _normalized(values, gains, norm[1], width)
    gl.store(cell(x, (token,)) + columns, values, real & (expert == 0))
    if len(router):
        gl.store(cell(logits, (token, expert)), gl.sum(values.to(gl.float32) * direction).to(values.dtype))


@gluon.jit
def normalize_heads(
    x: View, first: gl.tuple, second: gl.tuple, split: gl.tensor, heads: gl.tensor, width: gl.tensor, S: gl.constexpr
) -> None:
    """In place. Heads before the `split` take the first norm."""
    LANES: gl.constexpr = S.padded // 8
    ROWS: gl.constexpr = 32 // LANES * S.warps
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [S.warps, 1], [1, 0])
    admit_next_kernel(S.overlap)
    across = gl.cdiv(heads, ROWS)
    head = (gl.program_id(0) % across * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]
    columns = gl.arange(0, S.padded, gl.SliceLayout(0, LAYOUT))[None, :]
    gains = gl.where(head < split, _gains(first, columns, columns < width), _gains(second, columns, columns < width))
    await_previous_kernel(S.overlap)
    pointers, real = cell(x, (gl.program_id(0) // across, head)) + columns, (head < heads) & (columns < width)
    gl.store(pointers, _normalized(gl.load(pointers, real, 0), gains, first[1], width), real)


@gluon.jit
def choose_experts(
    logits: View, ids: View, shares: View, experts: gl.tensor, top_k: gl.tensor, summed: gl.tensor, S: gl.constexpr
) -> None:
    """A thread counts the experts that beat its own, which takes no exchange. The softmax is over the `summed` best."""
    RIVALS: gl.constexpr = min(S.padded, 128)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RIVALS // 4], [8, 4], [S.warps, 1], [1, 0])
    admit_next_kernel(S.overlap)
    token, expert = gl.program_id(0), gl.arange(0, S.padded, gl.SliceLayout(1, LAYOUT))
    await_previous_kernel(S.overlap)
    own = gl.load(cell(logits, (token,)) + expert, expert < experts, -float("inf")).to(gl.float32)
    rank, peak = gl.zeros_like(expert), own
    for first in gl.static_range(0, S.padded, RIVALS):
        rival = first + gl.arange(0, RIVALS, gl.SliceLayout(0, LAYOUT))[None, :]
        theirs = gl.load(cell(logits, (token,)) + rival, rival < experts, -float("inf")).to(gl.float32)
        # 16-bit logits leave room for the index, which breaks ties.
        beaten = (ordered(theirs) | 1023) - rival > ((ordered(own) | 1023) - expert)[:, None]
        rank += gl.sum(beaten.to(gl.int32), 1)
        peak = gl.maximum(peak, gl.max(gl.where(beaten, theirs, -float("inf")), 1))
    share = gl.exp(own - peak)
    share /= gl.sum(gl.where(rank < summed, share, 0.0))
    gl.store(cell(ids, (token, rank)), expert, rank < top_k)
    gl.store(cell(shares, (token, rank)), share, rank < top_k)

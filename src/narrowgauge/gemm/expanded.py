"""Kernels that expand the weight a tile at a time: the input gradient, and the dense weight for cards without wgmma.

A tile is 4 strips by 128 columns, decoded by 8 warps. Widths are multiples of 8.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..device.arguments import Matrix
from ..device.decode import by_column, cut_words, decode, gain
from ..device.views import matrix_of
from ..runtime.compat import async_load, barrier

WARPS, STRIPS, COLUMNS = 8, gl.constexpr(4), gl.constexpr(128)


@gluon.jit
def _load(plane: Matrix, strip: gl.tensor, starts: gl.tensor, LENGTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """[warp, element]: each warp's strip, from its own start."""
    strips = strip + gl.arange(0, 2 * STRIPS, gl.SliceLayout(1, LAYOUT))[:, None] % STRIPS
    within = starts[:, None] + gl.arange(0, LENGTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(plane.start + strips * plane.stride + within, (strips < plane.height) & (within < plane.width), 0)


@gluon.jit
def _load_tile(
    words: Matrix, scales: Matrix, zeros: Matrix, strip: gl.tensor, column: gl.tensor, DECODER: gl.constexpr
) -> gl.tuple:
    """The first four warps take the left half of the columns."""
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0])
    GROUPS: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1, 2], [4, 1, 8], [1, 8, 1], [0, 2, 1]))
    columns = column + gl.arange(0, 8, gl.SliceLayout(1, WORDS)) // STRIPS * 64
    packed = _load(words, strip, columns // 64 * (32 * DECODER.bits), 32 * DECODER.bits, WORDS)
    columns = column + gl.arange(0, 8, gl.SliceLayout(1, GROUPS)) // STRIPS * 64
    scale: gl.tuple = ()
    zero: gl.tuple = ()
    for offset in gl.static_range(0, 64, min(DECODER.group_size or 64, 64)):
        starts = (columns + offset) // (DECODER.group_size or 1 << 30) * 16
        scale += (_load(scales, strip, starts, 16, GROUPS),)
        if DECODER.zero_points:
            zero += (_load(zeros, strip, starts, 16, GROUPS),)
    return packed, scale, zero


@gluon.jit
def _decode_tile(loaded: gl.tuple, DTYPE: gl.constexpr, DECODER: gl.constexpr) -> gl.tensor:
    """[row, column] over the gain, with the rows of the weight's first half first."""
    A: gl.constexpr = gl.DotOperandLayout(0, gl.NVMMADistributedLayout([2, 0], [8, 1], [16, 8]), 2)
    packed, scale, zero = loaded
    zeros = (by_column(zero, 64, A),) if DECODER.zero_points else ()
    values = decode(cut_words(packed, 1)[0], zeros, (by_column(scale, 64, A),), [128, 64], A, DTYPE, DECODER)
    return values.reshape([2, STRIPS, 2, 8, 64]).permute(2, 1, 3, 0, 4).reshape([16 * STRIPS, COLUMNS])


@gluon.jit
def _features(strip: gl.tensor, half: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The weight's row behind each of a tile's rows, and whether it is inside its half."""
    row = gl.arange(0, 16 * STRIPS, LAYOUT)
    within = 8 * strip + row % (8 * STRIPS)
    return row // (8 * STRIPS) * half + within, within < half


@gluon.jit
def _store(
    result: Matrix, rows: gl.tensor, real: gl.tensor, column: gl.tensor, values: gl.tensor, IO: gl.constexpr
) -> None:
    columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, IO))[None, :]
    mask = (real & (rows < result.height))[:, None] & (columns < result.width)
    values = gl.convert_layout(values.to(result.start.dtype.element_ty), IO)
    gl.store(result.start + rows[:, None] * result.stride + columns, values, mask)


@gluon.jit
def dequantize(words: Matrix, scales: Matrix, zeros: Matrix, dense: Matrix, DECODER: gl.constexpr) -> None:
    DTYPE: gl.constexpr = dense.start.dtype.element_ty
    IO: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0])
    across, down = gl.cdiv(dense.width, COLUMNS), gl.cdiv(words.height, STRIPS)
    band, column = gl.program_id(0) // across, gl.program_id(0) % across * COLUMNS
    expert, strip = band // down, band % down * STRIPS
    words, scales, zeros = matrix_of(words, expert), matrix_of(scales, expert), matrix_of(zeros, expert)
    values = _decode_tile(_load_tile(words, scales, zeros, strip, column, DECODER), DTYPE, DECODER)
    rows, real = _features(strip, gl.cdiv(dense.height, 2), gl.SliceLayout(1, IO))
    _store(matrix_of(dense, expert), rows, real, column, values * gain(DTYPE), IO)


@gluon.jit
def _copy_gradients(stage: gl.shared_memory_descriptor, upstream: Matrix, token: gl.tensor, strip: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    tokens = gl.minimum(token + gl.arange(0, stage.shape[0], gl.SliceLayout(1, LAYOUT)), upstream.height - 1)
    features, real = _features(strip, gl.multiple_of(upstream.width // 2, 8), gl.SliceLayout(0, LAYOUT))
    async_load(stage, upstream.start + tokens[:, None] * upstream.stride + features[None, :], real[None, :])
    hopper.async_copy.commit_group()


@gluon.jit
def input_gradient(
    words: Matrix, scales: Matrix, zeros: Matrix, upstream: Matrix, result: Matrix, DECODER: gl.constexpr,
    TOKENS: gl.constexpr,
) -> None:  # fmt: skip
    """result = upstream @ weight, transposed. Each half of `upstream` is padded to whole strips.

    The sum runs along the weight's rows, so a decoded tile is no A fragment, and goes through shared memory.
    """
    STAGES: gl.constexpr = 4
    DTYPE: gl.constexpr = upstream.start.dtype.element_ty
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, TOKENS, 16])
    IO: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0])
    across = gl.cdiv(result.width, COLUMNS)
    token, column = gl.program_id(0) // across * TOKENS, gl.program_id(0) % across * COLUMNS
    gradients = gl.allocate_shared_memory(DTYPE, [STAGES, TOKENS, 16 * STRIPS], SHARED)
    tiles = gl.allocate_shared_memory(DTYPE, [2, 16 * STRIPS, COLUMNS], SHARED)

    for step in gl.static_range(STAGES - 1):
        _copy_gradients(gradients.index(step), upstream, token, step * STRIPS)
    loaded = _load_tile(words, scales, zeros, 0, column, DECODER)
    sums = hopper.warpgroup_mma_init(gl.zeros([COLUMNS, TOKENS], gl.float32, MMA))
    # At least one step, because a path around the loop makes ptxas serialise the wgmmas.
    for step in range(gl.maximum(gl.cdiv(words.height, STRIPS), 1)):
        tile, stage = tiles.index(step % 2), gradients.index(step % STAGES)
        tile.store(_decode_tile(loaded, DTYPE, DECODER))
        loaded = _load_tile(words, scales, zeros, (step + 1) * STRIPS, column, DECODER)
        hopper.async_copy.wait_group(STAGES - 2)
        hopper.fence_async_shared()
        barrier()
        sums = hopper.warpgroup_mma(tile.permute((1, 0)), stage.permute((1, 0)), sums, is_async=True)
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (sums,)))
        barrier()  # every warp is done with the previous step's buffers
        ahead = step + STAGES - 1
        _copy_gradients(gradients.index(ahead % STAGES), upstream, token, ahead * STRIPS)
    totals = hopper.warpgroup_mma_wait(0, (sums,)).permute(1, 0) * gain(DTYPE)
    hopper.async_copy.wait_group(0)
    barrier()  # the transposition reuses the buffers
    rows = token + gl.arange(0, TOKENS, gl.SliceLayout(1, IO))
    _store(result, rows, rows >= 0, column, totals, IO)

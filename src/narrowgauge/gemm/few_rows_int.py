"""The few-rows kernel for integer weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..device import warp_memory
from ..device.arguments import Gather, Groups, Matrix, Target
from ..device.decode import by_row, decode, gain
from ..device.epilogue import target_of_expert
from ..device.gather import source_rows
from ..device.groups import await_groups, find_group, tile_rows
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.registers import open_pairs, stack
from ..device.views import matrix_of
from .few_rows import multiply_tile, stage_address, threads


@gluon.jit
def _copy(
    matrix: Matrix, first: gl.tensor, step: gl.tensor, stage: gl.tensor, OFFSET: gl.constexpr, ROWS: gl.constexpr,
    LENGTH: gl.constexpr, ALONG_K: gl.constexpr, SWIZZLE: gl.constexpr, S: gl.constexpr, sources: gl.tuple,
) -> None:  # fmt: skip
    """LENGTH elements of ROWS rows. Past the width come zeros. Rows past the height are left: their sums are unused.

    `sources` has the rows that each copy takes in place of its own.
    """
    VECTOR: gl.constexpr = 128 // matrix.start.dtype.element_ty.primitive_bitwidth
    PER_ROW: gl.constexpr = LENGTH // VECTOR
    PER_WARP: gl.constexpr = LENGTH if ALONG_K else 0
    warp, lane = threads(32, S)
    before = step * (S.warps * PER_WARP)
    for start in gl.static_range(0, ROWS * PER_ROW, 32):
        row, vector = start // PER_ROW + lane // PER_ROW, start % PER_ROW + lane % PER_ROW
        source = matrix.start + (sources[start // 32] if len(sources) else first + row) * matrix.stride
        active = row < gl.minimum(matrix.height - first, ROWS)
        within = warp * PER_WARP + vector * VECTOR
        destination = stage_address(stage, warp, S) + OFFSET + (row * PER_ROW + (vector ^ row % SWIZZLE)) * 16
        warp_memory.copy(destination, source + within + before, within < matrix.width - before, active)


@gluon.jit
def _copy_weights(weight: gl.tuple, step: gl.tensor, stage: gl.tensor, DECODER: gl.constexpr, S: gl.constexpr) -> None:
    words, scales, zeros, first = weight
    GROUPED: gl.constexpr = DECODER.group_size is not None
    _copy(words, first, step, stage, 0, S.strips, S.word_bytes // 4, True, 1, S, ())
    if GROUPED:
        _copy(scales, first, step, stage, S.scales_offset, S.strips, 16 * S.groups, True, 1, S, ())
    if DECODER.zero_points:
        _copy(zeros, first, step, stage, S.zeros_offset, S.strips, 16 * S.groups, GROUPED, 1, S, ())


@gluon.jit
def _copy_inputs(inputs: gl.tuple, step: gl.tensor, stage: gl.tensor, DECODER: gl.constexpr, S: gl.constexpr) -> None:
    """Swizzled, so that tokens differ in bank."""
    x, first, sources = inputs
    _copy(x, first, step, stage, S.x_offset, S.tokens, S.run, True, 8, S, sources)


@gluon.jit
def _twist(token: gl.tensor) -> gl.tensor:
    """That swizzle, in bytes."""
    return token % 8 * 16


@gluon.jit
def _read_inputs(
    stage: gl.tensor, GROUP: gl.constexpr, DTYPE: gl.constexpr, B: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """One group's [warp, column, token], with the tokens repeated if they are fewer than an MMA's 8."""
    COLUMNS: gl.constexpr = S.run // S.groups
    TILES: gl.constexpr = max(S.tokens // 8, 1)
    warp, lane = threads(32, S)
    token = lane % min(S.tokens, 8)
    row = stage_address(stage, warp, S) + S.x_offset + token * (2 * S.run)
    fragments: gl.tuple = ()
    for tile in gl.static_range(TILES):
        for column in gl.static_range(GROUP * COLUMNS, (GROUP + 1) * COLUMNS, 32):
            fragments += warp_memory.load_matrices(row + ((column // 8 + lane // 8) ^ token) * 16 + 16 * tile * S.run)
    pairs = stack(fragments).reshape([S.warps, 8, 4, TILES, COLUMNS // 8])
    doubled = gl.join(pairs, pairs).permute(0, 4, 2, 5, 3, 1).reshape([S.warps, COLUMNS, 8 * TILES])
    return open_pairs(gl.convert_layout(doubled, B, assert_trivial=True), DTYPE)


@gluon.jit
def _read_group(
    stage: gl.tensor,
    OFFSET: gl.constexpr,
    INDEX: gl.constexpr,
    DTYPE: gl.constexpr,
    LAYOUT: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:
    """A scale or a zero for each [warp, row, 1]."""
    warp, row = threads(8, S)
    addresses = stage_address(stage, warp, S) + OFFSET + (8 * INDEX + row) * (DTYPE.primitive_bitwidth // 4)
    return by_row(warp_memory.load_pair(addresses, DTYPE), [S.warps, 16], gl.SliceLayout(2, LAYOUT))[:, :, None]


@gluon.jit
def _multiply(
    sums: gl.tuple, inputs: gl.tuple, weight: gl.tuple, stage: gl.tensor, DECODER: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """One step. Group scales apply to the fp32 products, which costs less than scaling the operand."""
    DTYPE: gl.constexpr = inputs[0].start.dtype.element_ty
    SCALES: gl.constexpr = weight[1].start.dtype.element_ty
    MMA: gl.constexpr = sums[0].type.layout
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    WORDS: gl.constexpr = S.word_bytes // 128 // S.groups  # of a lane, in one group
    warp, lane = threads(32, S)
    words: gl.tuple = ()
    for chunk in gl.static_range(0, S.strips * S.word_bytes, 512):
        words += warp_memory.load_words(stage_address(stage, warp, S) + lane * 16 + chunk)
    for group in gl.static_range(S.groups):
        b = _read_inputs(stage, group, DTYPE, gl.DotOperandLayout(1, MMA, 2), S)
        updated: gl.tuple = ()
        for strip in gl.static_range(S.strips):
            own = stack(words[(strip * S.groups + group) * WORDS : (strip * S.groups + group + 1) * WORDS])
            zero: gl.tuple = ()
            if DECODER.zero_points:
                zero = (_read_group(stage, S.zeros_offset, strip * S.groups + group, gl.uint8, A, S),)
            a = decode(own.reshape([S.warps, 8, 4, WORDS]), zero, (), [S.warps, 16, b.shape[1]], A, DTYPE, DECODER)
            if DECODER.group_size is None:
                updated += (mma_v2(a, b, sums[strip]),)
            else:
                scale = _read_group(stage, S.scales_offset, strip * S.groups + group, SCALES, MMA, S).to(gl.float32)
                updated += (sums[strip] + mma_v2(a, b, gl.zeros_like(sums[strip])) * scale,)
        sums = updated
    return sums


@gluon.jit
def few_rows(
    x: Matrix, words: Matrix, scales: Matrix, zeros: Matrix, admit_step: gl.tensor, target: Target, norm: gl.tuple,
    DECODER: gl.constexpr, FINISH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    token_tiles = gl.cdiv(x.height, S.tokens)
    first, token = gl.program_id(0) // token_tiles * S.strips, gl.program_id(0) % token_tiles * S.tokens
    corner = token, gl.minimum(token + S.tokens, x.height), first
    admit_next_kernel(S.overlap and S.early)
    multiply_tile(
        (x, token, ()), (words, scales, zeros, first), x.width, corner, admit_step, target,
        _copy_inputs, _copy_weights, _multiply, gain(x.start.dtype.element_ty), DECODER, FINISH, S, norm, _twist,
    )  # fmt: skip


@gluon.jit
def few_rows_of_experts(
    x: Matrix, gather: Gather, words: Matrix, scales: Matrix, zeros: Matrix, groups: Groups, admit_step: gl.tensor,
    target: Target, DECODER: gl.constexpr, FINISH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """The planes are those of the first expert."""
    await_groups(groups, S.overlap)
    weight_tiles = gl.cdiv(words.height, S.strips)
    token_tile, first = gl.program_id(0) // weight_tiles, gl.program_id(0) % weight_tiles * S.strips
    if len(gather) and len(groups.counts):  # at the end, blocks without rows would hold up the second product
        token_tiles = gl.num_programs(0) // weight_tiles
        first, token_tile = gl.program_id(0) // token_tiles * S.strips, gl.program_id(0) % token_tiles
    group = find_group(groups, token_tile, S.tokens, True)
    if group.rows > 0:
        token, token_end = tile_rows(group, token_tile, S.tokens)
        sources: gl.tuple = ()
        for row in gl.static_range(0, S.tokens, 2):
            sources += (source_rows(gather, token + row + threads(32, S)[1] // 16, token_end),)
        expert = group.number
        multiply_tile(
            (Matrix(x.start, x.stride, token_end, x.width), token, sources),
            (matrix_of(words, expert), matrix_of(scales, expert), matrix_of(zeros, expert), first),
            x.width, (token, token_end, first), admit_step, target_of_expert(target, expert, FINISH),
            _copy_inputs, _copy_weights, _multiply, gain(x.start.dtype.element_ty), DECODER, FINISH, S, (), _twist,
        )  # fmt: skip
    elif gl.program_id(0) == 0:  # or a launch without rows could end before the previous one
        await_previous_kernel(S.overlap)

"""The mma.sync kernel, for row counts at which only the weight's bytes matter.

The weight is the A operand. A block owns a few strips and its warps split K, so no block waits for another. Operands
stream through shared memory, whose stages fill with weights before the previous kernel has ended. (Prefetching into
registers needs a fully unrolled loop: ptxas puts all loop-carried loads on one scoreboard.)
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from ..device.decode import by_row, cut_words, decode, gain
from ..device.epilogue import Target, fetch_operands, finish
from ..device.matrix import Matrix
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.registers import cut
from ..runtime.compat import async_load


@gluon.jit
def _allocate(
    matrix: Matrix, ROWS: gl.constexpr, LENGTH: gl.constexpr, SWIZZLE: gl.constexpr, S: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Stages of [row, warp, element]."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(ROWS, 8) if SWIZZLE else 1, [2, 0, 1])
    return gl.allocate_shared_memory(matrix.start.dtype.element_ty, [S.stages, ROWS, S.warps, LENGTH], LAYOUT)


@gluon.constexpr_function
def _copy_layout(shape: list[int], dtype: gl.dtype) -> gl.BlockedLayout:
    vector = 128 // dtype.primitive_bitwidth
    lanes = min(32, shape[2] // vector)
    return gl.BlockedLayout([1, 1, vector], [32 // lanes, 1, lanes], [1, shape[1], 1], [2, 0, 1])


@gluon.jit
def _copy(stage: gl.shared_memory_descriptor, matrix: Matrix, first: gl.tensor, step: gl.tensor, ALONG_K: gl.constexpr) -> None:
    """Past the matrix's width come zeros, and past its height the last row again, whose results are not stored."""
    LAYOUT: gl.constexpr = _copy_layout(stage.shape, stage.dtype)
    PER_WARP: gl.constexpr = stage.shape[2] if ALONG_K else 0
    row = gl.arange(0, stage.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    warp = gl.arange(0, stage.shape[1], gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    element = gl.arange(0, stage.shape[2], gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    within, before = warp * PER_WARP + element, step * (stage.shape[1] * PER_WARP)
    pointers = matrix.start + gl.minimum(first + row, matrix.height - 1) * matrix.stride + within
    async_load(stage, pointers + before, within < matrix.width - before)


@gluon.jit
def _copy_weights(
    stages: gl.tuple, stage: gl.tensor, words: Matrix, scales: Matrix, zeros: Matrix, first: gl.tensor, step: gl.tensor,
    DECODER: gl.constexpr,
) -> None:  # fmt: skip
    word_stages, scale_stages, zero_stages = stages
    for strip in gl.static_range(len(word_stages)):
        _copy(word_stages[strip].index(stage), words, first + strip, step, True)
    if DECODER.group_size is not None:
        _copy(scale_stages[0].index(stage), scales, first, step, True)
    if DECODER.zero_points:
        _copy(zero_stages[0].index(stage), zeros, first, step, DECODER.group_size is not None)


@gluon.jit
def _read_groups(stages: gl.tuple, stage: gl.tensor, LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Scales or zeros, if there are any: a [warp, row] tensor for each strip and, within it, each group."""
    LANES: gl.constexpr = gl.BlockedLayout([1, 1, 1, 2], [4, 1, 1, 8], [1, 1, S.warps, 1], [0, 3, 2, 1])
    rows: gl.tuple = ()
    if len(stages):
        strips = cut(stages[0].index(stage).load(gl.SliceLayout(0, LANES)), stages[0].shape[1], 0)
        for strip in gl.static_range(S.strips):
            groups = cut(strips[strip], stages[0].shape[3] // 16, 2)
            for group in gl.static_range(len(groups)):
                rows += (by_row(groups[group], [S.warps, 16], LAYOUT),)
    return rows


@gluon.jit
def _read_inputs(stage: gl.shared_memory_descriptor, S: gl.constexpr) -> gl.tensor:
    """[warp, column, token], with the tokens repeated if they are fewer than an MMA's 8."""
    COPIES: gl.constexpr = max(8 // S.tokens, 1)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1, 2], [COPIES, 8 // COPIES, 1, 4], [1, 1, S.warps, 1], [3, 1, 0, 2])
    inputs = stage.load(gl.SliceLayout(0, LAYOUT)).expand_dims(0).broadcast_to([COPIES, S.tokens, S.warps, S.run])
    return inputs.reshape([COPIES * S.tokens, S.warps, S.run]).permute(1, 2, 0)


@gluon.jit
def _multiply(
    sums: gl.tensor, words: gl.tensor, scales: gl.tuple, zeros: gl.tuple, inputs: gl.tuple, DECODER: gl.constexpr
) -> gl.tensor:
    """One strip's step. Group scales apply to the fp32 products, which costs less than scaling the operand."""
    MMA: gl.constexpr = sums.type.layout
    SHAPE: gl.constexpr = [sums.shape[0], 16, inputs[0].shape[1]]
    groups = cut_words(words.reshape([words.shape[1], words.shape[2]]), len(inputs))
    for group in gl.static_range(len(inputs)):
        zero = zeros[group : group + 1]
        a = decode(groups[group], zero, (), SHAPE, gl.DotOperandLayout(0, MMA, 2), inputs[0].dtype, DECODER)
        b = gl.convert_layout(inputs[group], gl.DotOperandLayout(1, MMA, 2), assert_trivial=True)
        if len(scales):
            sums += ampere.mma_v2(a, b, gl.zeros_like(sums)) * scales[group].to(gl.float32)[:, :, None]
        else:
            sums = ampere.mma_v2(a, b, sums)
    return sums


@gluon.jit
def few_rows(
    x: Matrix, words: Matrix, scales: Matrix, zeros: Matrix, admit_step: gl.tensor, target: Target,
    DECODER: gl.constexpr, FINISH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    TOKENS: gl.constexpr = max(S.tokens, 8)
    GROUPS: gl.constexpr = S.run // (DECODER.group_size or S.run)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.warps, 1, 1], [1, 16, 8])
    # [warp, token, feature, half], with all the warps' shares of a total in one thread
    TOTALS: gl.constexpr = gl.BlockedLayout([S.warps, 1, 1, 2], [1, 4, 8, 1], [1, S.warps, 1, 1], [3, 2, 1, 0])
    OUT: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(0, TOTALS))

    token_tiles = gl.cdiv(x.height, S.tokens)
    first, token = gl.program_id(0) // token_tiles * S.strips, gl.program_id(0) % token_tiles * S.tokens
    token_end, steps = gl.minimum(token + S.tokens, x.height), gl.cdiv(x.width, S.warps * S.run)
    x_stages = _allocate(x, S.tokens, S.run, True, S)
    word_stages: gl.tuple = ()
    for _ in gl.static_range(S.strips):  # apart, because their number need not be a power of two
        word_stages += (_allocate(words, 1, S.run * DECODER.bits // 2, False, S),)
    scale_stages = () if DECODER.group_size is None else (_allocate(scales, S.padded_strips, 16 * GROUPS, False, S),)
    zero_stages = (_allocate(zeros, S.padded_strips, 16 * GROUPS, False, S),) if DECODER.zero_points else ()
    stages = (word_stages, scale_stages, zero_stages)

    for step in gl.static_range(S.stages):
        _copy_weights(stages, step, words, scales, zeros, first, step, DECODER)
    await_previous_kernel(S.overlap)
    if admit_step < 0:
        admit_next_kernel(S.overlap)
    for step in gl.static_range(S.stages):
        _copy(x_stages.index(step), x, token, step, True)
        ampere.async_copy.commit_group()
    operands: gl.tuple = ()
    for strip in gl.static_range(S.strips):
        operands += (fetch_operands(target, (token, token_end, (first + strip) * 8), [TOKENS, 8], OUT, OUT, FINISH),)

    sums = (gl.zeros([S.warps, 16, TOKENS], gl.float32, MMA),) * S.strips
    stage = 0
    for step in range(steps):
        ampere.async_copy.wait_group(S.stages - 1)
        if step == admit_step:
            admit_next_kernel(S.overlap)
        inputs = cut(_read_inputs(x_stages.index(stage), S), GROUPS, 1)
        scale = _read_groups(scale_stages, stage, gl.SliceLayout(2, MMA), S)
        zero = _read_groups(zero_stages, stage, gl.SliceLayout(2, gl.DotOperandLayout(0, MMA, 2)), S)
        packed: gl.tuple = ()
        for strip in gl.static_range(S.strips):
            source = word_stages[strip].index(stage)
            packed += (source.load(_copy_layout(source.shape, gl.int32)),)
        if step + S.stages < steps:
            _copy_weights(stages, stage, words, scales, zeros, first, step + S.stages, DECODER)
            _copy(x_stages.index(stage), x, token, step + S.stages, True)
        ampere.async_copy.commit_group()
        stage = gl.where(stage == S.stages - 1, 0, stage + 1)

        updated: gl.tuple = ()
        for strip in gl.static_range(S.strips):
            own_scale, own_zero = (
                scale[strip * GROUPS : (strip + 1) * GROUPS],
                zero[strip * GROUPS : (strip + 1) * GROUPS],
            )
            updated += (_multiply(sums[strip], packed[strip], own_scale, own_zero, inputs, DECODER),)
        sums = updated
    ampere.async_copy.wait_group(0)

    shares: gl.tuple = ()
    for strip in gl.static_range(S.strips):
        share = sums[strip].reshape([S.warps, 2, 8, TOKENS]).permute(0, 3, 2, 1)
        shares += (
            gl.allocate_shared_memory(gl.float32, share.shape, gl.SwizzledSharedLayout(1, 1, 1, [3, 2, 1, 0]), share),
        )
    for strip in gl.static_range(S.strips):
        halves = gl.split(gl.sum(shares[strip].load(TOTALS), 0) * gain(x.start.dtype.element_ty))
        totals = (
            gl.convert_layout(halves[0], OUT, assert_trivial=True),
            gl.convert_layout(halves[1], OUT, assert_trivial=True),
        )
        finish(totals, operands[strip], target, (token, token_end, (first + strip) * 8), OUT, FINISH)

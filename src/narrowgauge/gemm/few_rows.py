"""The loop of the mma.sync kernels, for row counts at which only the weight's bytes matter.

The weight is the A operand. A block owns a few strips and its warps split K, so no block waits for another. Each warp
streams its operands through a ring of its own in shared memory, which fills with weights before the previous kernel
has ended. (Registers would need a fully unrolled loop: ptxas puts all loop-carried loads on one scoreboard.)

A stage holds the words, scales, zeros, x and a norm's gains, at the offsets that `settings.FewRows` gives.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device import warp_memory
from ..device.arguments import Target
from ..device.epilogue import fetch_operands, finish
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.ptx import shared_base
from ..runtime.compat import barrier
from .few_rows_norm import apply_gains, copy_gains, inverse_rms, no_squares, share_squares


@gluon.jit
def threads(LANES: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """The indices of a [warp, lane] tensor. With fewer than 32 lanes, neighbours share a value."""
    LAYOUT: gl.constexpr = gl.SliceLayout(
        0, gl.BlockedLayout([1, 1, 1], [32 // LANES, 1, LANES], [1, S.warps, 1], [0, 2, 1])
    )
    return gl.arange(0, S.warps, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, LANES, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def stage_address(stage: gl.tensor, warp: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + warp * (S.stages * S.stage_bytes) + stage * S.stage_bytes


@gluon.jit
def multiply_tile(
    inputs: gl.tuple, weight: gl.tuple, width: gl.tensor, corner: gl.tuple, admit_step: gl.tensor, target: Target,
    COPY_INPUTS: gl.constexpr, COPY_WEIGHTS: gl.constexpr, MULTIPLY: gl.constexpr, GAIN: gl.constexpr,
    DECODER: gl.constexpr, FINISH: gl.constexpr, S: gl.constexpr, norm: gl.tuple, TWIST: gl.constexpr,
) -> None:  # fmt: skip
    """`corner` is the first token, the end of the tokens and the first strip. The three functions each do one step."""
    TOKENS: gl.constexpr = max(S.tokens, 8)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.warps, 1, 1], [1, 16, 8])
    # [warp, token, feature, half], with all the warps' shares of a total in one thread
    TOTALS: gl.constexpr = gl.BlockedLayout([S.warps, 1, 1, 2], [1, 4, 8, 1], [1, S.warps, 1, 1], [3, 2, 1, 0])
    OUT: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(0, TOTALS))
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [3, 2, 1, 0])

    token, token_end, first = corner
    steps = gl.cdiv(width, S.warps * S.run)

    for step in gl.static_range(S.stages):
        if S.overlap and step >= S.window:
            warp_memory.wait(S.window - 1)
        COPY_WEIGHTS(weight, step, step, DECODER, S)
        if len(norm):
            copy_gains(norm, width, step, stage_address(step, threads(32, S)[0], S), threads(32, S), S)
        warp_memory.commit()
    await_previous_kernel(S.overlap)
    if admit_step < 0:
        admit_next_kernel(S.overlap)
    for step in gl.static_range(S.stages):
        COPY_INPUTS(inputs, step, step, DECODER, S)
        warp_memory.commit()
    operands: gl.tuple = ()
    for strip in gl.static_range(S.strips):
        operands += (fetch_operands(target, (token, token_end, (first + strip) * 8, 0), [TOKENS, 8], OUT, OUT, FINISH),)

    sums = (gl.zeros([S.warps, 16, TOKENS], gl.float32, MMA),) * S.strips
    stage = 0
    if len(norm):
        squares = no_squares(S)
    for step in range(steps):
        warp_memory.wait(S.stages - 1)
        if step == admit_step:
            admit_next_kernel(S.overlap)
        if len(norm):
            squares = apply_gains(squares, stage, stage_address, TWIST, S)
        sums = MULTIPLY(sums, inputs, weight, stage, DECODER, S)
        if step + S.stages < steps:
            warp_memory.converge()
            COPY_WEIGHTS(weight, step + S.stages, stage, DECODER, S)
            COPY_INPUTS(inputs, step + S.stages, stage, DECODER, S)
            if len(norm):
                copy_gains(norm, width, step + S.stages, stage_address(stage, threads(32, S)[0], S), threads(32, S), S)
        warp_memory.commit()
        stage = gl.where(stage == S.stages - 1, 0, stage + 1)
    warp_memory.wait(0)
    barrier()  # Gluon's buffers take the place of the rings

    shares: gl.tuple = ()
    for strip in gl.static_range(S.strips):
        share = sums[strip].reshape([S.warps, 2, 8, TOKENS]).permute(0, 3, 2, 1)
        shares += (gl.allocate_shared_memory(gl.float32, share.shape, PLAIN, share),)
    if len(norm):
        factor = inverse_rms(share_squares(squares, S), norm, width, TOTALS, OUT)
    for strip in gl.static_range(S.strips):
        lower, upper = gl.split(gl.sum(shares[strip].load(TOTALS), 0) * GAIN)
        totals = gl.convert_layout(lower, OUT, assert_trivial=True), gl.convert_layout(upper, OUT, assert_trivial=True)
        if len(norm):
            totals = totals[0] * factor, totals[1] * factor
        finish(totals, operands[strip], target, (token, token_end, (first + strip) * 8, 0), OUT, FINISH)

"""The wgmma kernel. The weight is the register operand, so the product is transposed: tokens run along N.

One warp loads the weight and never waits for the previous kernel; one loads x. A team has a warp for each strip, and
decodes one run of columns while the tensor cores work on the one before. With two teams, they take steps in turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..device import barriers, cluster_sum, stream_sum
from ..device.arguments import Target, Work
from ..device.decode import by_column, cut_words, decode, gain
from ..device.epilogue import fetch_operands, finish, split_halves, target_of_expert
from ..device.gather import copy_rows, find_rows
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.ptx import shared_base
from ..device.registers import cut, join_columns
from ..device.ring import advance, await_stage, claim, first_cursor, make_ring, release
from ..device.schedule import count_segments, segment
from ..runtime.compat import await_products, tma_load
from .tiles import Experts, count_tiles, place


@gluon.jit
def _load_inputs(
    x: tma.tensor_descriptor, stages: gl.shared_memory_descriptor, ring: gl.tuple, work: Work, experts: Experts,
    S: gl.constexpr,
) -> None:  # fmt: skip
    cursor = first_cursor(0)
    await_previous_kernel(True)
    work = count_tiles(work, experts)
    segments = count_segments(work, S)
    for index in range(segments):
        tile, first, end = segment(work, index, S)
        token, token_end = place(work, tile, experts, S)[:2]
        if S.gathers:
            half = barriers.thread_index() // 32
            rows = find_rows(experts.gather, token, token_end, half, S.tokens)
        for step in range(first, end):
            if (index == segments - 1) & (step == gl.maximum(first, end - work.lead)):
                admit_next_kernel(True)
            full = claim(ring, cursor)
            if S.gathers:
                start, stride, _, width = experts.x
                target, byte = shared_base() + cursor[0] * S.x_bytes, 2 * step * S.step
                copy_rows(
                    target, start, 2 * stride, rows, token_end - token, half, byte, 2 * width, S.tokens, S.step // 64
                )
                hopper.async_copy.mbarrier_arrive(full)
                mbarrier.arrive(full)
            else:
                for height in gl.static_range(S.tokens, S.tokens // 2, -S.height_step):  # Gluon wants a constant
                    mbarrier.expect(full, 2 * height * S.step, pred=work.loaded_tokens == height)
                tma_load(x, [token, step * S.step], full, stages.index(cursor[0]))
            cursor = advance(ring, cursor, 1)
    cluster_sum.stand_by(S)


@gluon.jit
def _load_weights(
    planes: gl.tuple, stages: gl.tuple, ring: gl.tuple, work: Work, experts: Experts, DECODER: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    cursor, work = first_cursor(0), count_tiles(work, experts)
    for index in range(count_segments(work, S)):
        tile, first, end = segment(work, index, S)
        _, _, strip, _, expert = place(work, tile, experts, S)
        if len(experts):
            strip += expert * experts.strips
        for step in range(first, end):
            full = claim(ring, cursor)
            mbarrier.expect(full, S.weight_bytes)
            tma_load(planes[0], [strip, step * planes[0].block_shape[1]], full, stages[0].index(cursor[0]))
            group = 0 if DECODER.group_size is None else step * S.step // DECODER.group_size
            for plane in gl.static_range(1, len(planes)):
                tma_load(planes[plane], [strip, group * 16], full, stages[plane].index(cursor[0]))
            cursor = advance(ring, cursor, 1)
    cluster_sum.stand_by(S)


@gluon.jit
def _read_groups(
    stage: gl.shared_memory_descriptor, A: gl.constexpr, DECODER: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """For each run of columns in the step, a tensor that broadcasts against its operand."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1, 2], [4, 1, 8], [1, S.strips, 1], [0, 2, 1]))
    groups = cut(stage.load(LAYOUT), stage.shape[1] // 16, 1)
    GROUP: gl.constexpr = DECODER.group_size or S.step
    runs: gl.tuple = ()
    for column in gl.static_range(0, S.step, S.run):
        runs += (by_column(groups[column // GROUP : (column + S.run - 1) // GROUP + 1], S.run, A),)
    return runs


@gluon.constexpr_function
def _mma(strips: int, tokens: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [strips, 1], [16, tokens, 16])


@gluon.jit
def _amplify(sums: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Opaque, or the narrow and the wide loop would share accumulators, and ptxas would serialise both."""
    factor = gl.full_like(sums, gain(DTYPE))
    return gl.inline_asm_elementwise("mul.f32 $0, $1, $2;", "=f,f,f", [sums, factor], gl.float32, False, 1)


@gluon.jit
def _multiply_segment(
    inputs: gl.shared_memory_descriptor, planes: gl.tuple, ring: gl.tuple, cursor: gl.tuple, steps: gl.tensor,
    TOKENS: gl.constexpr, DECODER: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Only the first TOKENS of the tile. Gluon's shapes are powers of two, so other numbers take two products."""
    NARROW: gl.constexpr = TOKENS & TOKENS - 1 != 0
    ROWS: gl.constexpr = 16 * S.strips
    FIRST: gl.constexpr = S.tokens // 2 if NARROW else TOKENS
    REST: gl.constexpr = TOKENS - FIRST
    A: gl.constexpr = gl.DotOperandLayout(0, _mma(S.strips, FIRST), 2)
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [S.strips, 1], [1, 0])
    # A run may stay in flight only while another run's registers are written.
    LAG: gl.constexpr = 1 if S.run < S.step else 0
    first = hopper.warpgroup_mma_init(gl.zeros([ROWS, FIRST], gl.float32, _mma(S.strips, FIRST)))
    if NARROW:
        rest = hopper.warpgroup_mma_init(gl.zeros([ROWS, REST], gl.float32, _mma(S.strips, REST)))
    for step in range(gl.maximum(steps, 1)):  # a path around the loop makes ptxas serialise the wgmmas
        await_stage(ring, cursor)
        if S.gathers:
            barriers.fence_proxies()
        stage = cursor[0]
        words = cut_words(planes[0].index(stage).load(WORDS), S.step // S.run)
        if DECODER.group_size is not None:
            scales = _read_groups(planes[1].index(stage), A, DECODER, S)
        if DECODER.zero_points:
            zeros = _read_groups(planes[len(planes) - 1].index(stage), A, DECODER, S)
        for run in gl.static_range(S.step // S.run):
            zero = (zeros[run],) if DECODER.zero_points else ()
            scale = () if DECODER.group_size is None else (scales[run],)
            a = decode(words[run], zero, scale, [ROWS, S.run], A, inputs.dtype, DECODER)
            b = inputs.index(stage).slice(run * S.run, S.run, 1)
            if NARROW:
                first = hopper.warpgroup_mma(a, b.slice(0, FIRST).permute((1, 0)), first, is_async=True)
                a = gl.convert_layout(a, gl.DotOperandLayout(0, _mma(S.strips, REST), 2), assert_trivial=True)
                rest = hopper.warpgroup_mma(a, b.slice(FIRST, REST).permute((1, 0)), rest, is_async=True)
                both = await_products(2 * LAG, (first, rest))
                first, rest = hopper.warpgroup_mma_init(both[0]), hopper.warpgroup_mma_init(both[1])
            else:
                b = b.slice(0, FIRST) if FIRST < S.tokens else b
                first = hopper.warpgroup_mma(a, b.permute((1, 0)), first, is_async=True)
                first = hopper.warpgroup_mma_init(await_products(LAG, (first,)))
            if run == 0:  # the previous step's products are done
                release(ring, cursor, LAG * S.teams, step >= LAG)
        cursor = advance(ring, cursor, S.teams)
    if NARROW:
        done = await_products(0, (first, rest))
        parts = cut(_amplify(done[0], inputs.dtype), FIRST // REST, 1)
        last = gl.convert_layout(_amplify(done[1], inputs.dtype), parts[0].type.layout, assert_trivial=True)
        whole = join_columns(parts + (last,) + (gl.zeros_like(last),) * (FIRST // REST - 1))
        sums = gl.convert_layout(whole, _mma(S.strips, S.tokens), assert_trivial=True)
    else:
        sums = _amplify(await_products(0, (first,)), inputs.dtype)
        if FIRST < S.tokens:
            whole = join_columns((sums,) + (gl.zeros_like(sums),) * (S.tokens // FIRST - 1))
            sums = gl.convert_layout(whole, _mma(S.strips, S.tokens), assert_trivial=True)
    if LAG:
        release(ring, cursor, S.teams, True)
    return sums, cursor


@gluon.jit
def _multiply_narrowest(
    inputs: gl.shared_memory_descriptor, planes: gl.tuple, ring: gl.tuple, cursor: gl.tuple, steps: gl.tensor,
    tokens: gl.tensor, INDEX: gl.constexpr, DECODER: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """With the first of the widths, from this INDEX on, that holds the tokens."""
    if INDEX == len(S.widths) - 1 or tokens <= S.widths[INDEX]:
        sums, cursor = _multiply_segment(inputs, planes, ring, cursor, steps, S.widths[INDEX], DECODER, S)
    else:
        sums, cursor = _multiply_narrowest(inputs, planes, ring, cursor, steps, tokens, INDEX + 1, DECODER, S)
    return sums, cursor


@gluon.constexpr_function
def _halves_layout(warps: int) -> gl.BlockedLayout:
    """Where `split_halves` leaves an accumulator's [token, feature]."""
    return gl.BlockedLayout([2, 1], [4, 8], [1, warps], [0, 1])


@gluon.constexpr_function
def _rows_layout(features: int, width: int, warps: int) -> gl.BlockedLayout:
    lanes = min(features // width, 32)
    return gl.BlockedLayout([1, width], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def _slice_tokens(tokens: int, residual: bool) -> int:
    return 32 if tokens == 256 and residual else min(tokens, 64)  # or the largest tile would spill


@gluon.jit
def _finish_tile(sums: gl.tensor, target: Target, corner: gl.tuple, FINISH: gl.constexpr, S: gl.constexpr) -> None:
    """In slices of tokens, which bounds the registers and the shared memory that transposing takes."""
    SHAPE: gl.constexpr = [_slice_tokens(S.tokens, FINISH.combine is not None), 8 * S.strips]
    SLICES: gl.constexpr = S.tokens // SHAPE[0]
    MATH: gl.constexpr = _halves_layout(S.strips)
    IO: gl.constexpr = _rows_layout(SHAPE[1], 8, S.strips)
    slices = cut(sums, SLICES, 1)
    operands = fetch_operands(target, corner, SHAPE, MATH, IO, FINISH)
    for index in gl.static_range(SLICES):
        here, current = corner, operands
        if index + 1 < SLICES:
            corner = (corner[0] + SHAPE[0], corner[1], corner[2], corner[3])
            operands = fetch_operands(target, corner, SHAPE, MATH, IO, FINISH)
        if not S.uneven or index == 0 or here[0] < here[1]:
            finish(split_halves(slices[index], MATH), current, target, here, IO, FINISH)


@gluon.jit
def _finish_share(
    sums: gl.tensor, target: Target, corner: gl.tuple, TEAM: gl.constexpr, FINISH: gl.constexpr, S: gl.constexpr
) -> None:
    """Each team in the cluster totals and stores some of the tile's tokens."""
    SHAPE: gl.constexpr = [S.tokens // (S.cluster * S.teams), 8 * S.strips]
    IO: gl.constexpr = _rows_layout(SHAPE[1], 2, S.strips)
    first = (gl.program_id(0) % S.cluster * S.teams + TEAM) * SHAPE[0]
    corner = (corner[0] + first, corner[1], corner[2], corner[3])
    operands = fetch_operands(target, corner, SHAPE, IO, IO, FINISH)
    cluster_sum.publish(split_halves(sums, _halves_layout(S.strips)), TEAM, S)
    tokens = first + gl.arange(0, SHAPE[0], gl.SliceLayout(1, IO))
    totals = cluster_sum.gather(tokens, gl.arange(0, SHAPE[1], gl.SliceLayout(0, IO)), S)
    finish(totals, operands, target, corner, IO, FINISH)
    cluster_sum.leave(S)


@gluon.jit
def _multiply(
    TEAM: gl.constexpr,
    shared: gl.tuple,
    work: Work,
    target: Target,
    DECODER: gl.constexpr,
    FINISH: gl.constexpr,
    S: gl.constexpr,
) -> None:
    inputs, planes, ring, tokens, scratch, experts = shared
    cursor, work = first_cursor(TEAM), count_tiles(work, experts)
    for index in range(count_segments(work, S)):
        tile, first, end = segment(work, index, S)
        token, token_end, strip, own_strip, expert = place(work, tile, experts, S)
        corner = (token, token_end if len(experts) else gl.minimum(token_end, tokens), 8 * strip, 8 * own_strip)
        height = token_end - token if len(experts) else work.tile_tokens
        await_previous_kernel(True)
        steps = gl.cdiv(end - first - TEAM, S.teams)
        sums, cursor = _multiply_narrowest(inputs, planes, ring, cursor, steps, height, 0, DECODER, S)
        if S.single_tile:
            _finish_share(sums, target, corner, TEAM, FINISH, S)
        elif not S.stream:
            _finish_tile(sums, target_of_expert(target, expert, FINISH) if len(experts) else target, corner, FINISH, S)
        elif first > 0:
            stream_sum.hand_over(sums, work, scratch)
        else:
            _finish_tile(stream_sum.collect(sums, work, tile, scratch), target, corner, FINISH, S)


@gluon.jit
def _allocate(tiles: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tiles.dtype, [STAGES, tiles.block_shape[0], tiles.block_shape[1]], tiles.layout)


@gluon.jit
def many_rows(
    x: tma.tensor_descriptor, weight: gl.tuple, work: Work, target: Target, experts: Experts, scratch: gl.tuple,
    DECODER: gl.constexpr, FINISH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """`weight` is the tiles of the words, then of the group scales and of the zeros if there are any."""
    inputs = _allocate(x, S.stages + S.spare_stages)
    planes: gl.tuple = ()
    for plane in gl.static_range(len(weight)):
        planes += (_allocate(weight[plane], S.stages),)
    ring = make_ring(S.stages, 2, S.strips)
    shared = (inputs, planes, ring, x.shape[0], scratch, experts)
    LOADER_REGISTERS: gl.constexpr = S.loader_registers
    # The last three partitions make up a warpgroup, so that no warp idles outside the cluster's barrier.
    if S.gathers:
        gl.warp_specialize(
            [
                (_multiply, (gl.constexpr(0), shared, work, target, DECODER, FINISH, S)),
                (_load_inputs, (x, inputs, ring, work, experts, S)),
                (_load_weights, (weight, planes, ring, work, experts, DECODER, S)),
            ],
            [2, 1],
            [LOADER_REGISTERS, LOADER_REGISTERS],
        )
    elif S.teams == 1:
        gl.warp_specialize(
            [
                (_multiply, (gl.constexpr(0), shared, work, target, DECODER, FINISH, S)),
                (cluster_sum.stand_by, (S,)),
                (_load_weights, (weight, planes, ring, work, experts, DECODER, S)),
                (_load_inputs, (x, inputs, ring, work, experts, S)),
            ],
            [2, 1, 1],
            [LOADER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (gl.constexpr(0), shared, work, target, DECODER, FINISH, S)),
                (_multiply, (gl.constexpr(1), shared, work, target, DECODER, FINISH, S)),
                (cluster_sum.stand_by, (S,)),
                (_load_weights, (weight, planes, ring, work, experts, DECODER, S)),
                (_load_inputs, (x, inputs, ring, work, experts, S)),
            ],
            [S.strips, 2, 1, 1],
            [S.team_registers, LOADER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
        )

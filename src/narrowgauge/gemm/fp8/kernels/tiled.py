"""The wgmma kernel for FP8 weights: dense, batched or grouped, with FP8 or 16-bit inputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import barriers, cluster_sum, stream_sum, warp_memory
from ....device.arguments import Groups, Target, Work
from ....device.overlap import await_previous_kernel
from ....device.registers import cut, join_columns
from .load import load
from .multiply import multiply_segment
from .operands import Operand, target_of_group
from .results import finish_share, stage_tile, store_tile, zero_unused
from .signals import Ticket, free, full, issued, read_ticket
from .tickets import count_tiles, issue_tickets


@gluon.jit
def _joined(totals: gl.tuple) -> gl.tensor:
    return totals[0] if len(totals) == 1 else join_columns(totals)


@gluon.jit
def _collect(totals: gl.tuple, work: Work, ticket: Ticket, scratch: gl.tuple) -> gl.tuple:
    parts = cut(stream_sum.collect(_joined(totals), work, ticket.tile, scratch), len(totals), 1)
    collected: gl.tuple = ()
    for part in gl.static_range(len(totals)):
        collected += (gl.convert_layout(parts[part], totals[0].type.layout, assert_trivial=True),)
    return collected


@gluon.jit
def _multiply(
    memory: gl.shared_memory_descriptor, work: Work, target: Target, group_stride: gl.tensor, scratch: gl.tuple,
    FINISH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    await_previous_kernel(True)
    index, stage, phase = 0, 0, 0
    barriers.await_phase(full(stage, S), phase)
    ticket = read_ticket(index, S)
    if S.single_tile:
        totals, stage, phase = multiply_segment(memory, ticket, stage, phase, S)
        finish_share(totals, ticket, target_of_group(target, ticket.group, group_stride), FINISH, S)
    else:
        while ticket.steps > 0:
            totals, stage, phase = multiply_segment(memory, ticket, stage, phase, S)
            ticket = read_ticket(index, S)  # again, so that it takes no registers in the loop
            barriers.await_phase(full(S.stages, S), ~index & 1)
            if S.stream and ticket.first > 0:
                stream_sum.hand_over(_joined(totals), work, scratch)
            else:
                if S.stream:
                    totals = _collect(totals, work, ticket, scratch)
                stage_tile(totals, ticket, target_of_group(target, ticket.group, group_stride), FINISH, S)
            warp_memory.converge()
            barriers.arrive(free(S.stages, S), True)
            index += 1
            barriers.await_phase(full(stage, S), phase)
            ticket = read_ticket(index, S)
        barriers.await_phase(full(S.stages, S), ~index & 1)
        barriers.arrive(free(S.stages, S), True)


@gluon.jit
def _schedule_and_store(
    work: Work, groups: Groups, zeroed: gl.tensor, target: Target, group_stride: gl.tensor, scratch: gl.tuple,
    S: gl.constexpr,
) -> None:  # fmt: skip
    work, index = count_tiles(work, groups, S), gl.to_tensor(0)
    progress = issue_tickets(work, groups, target.half, (index, index), index, scratch, S)
    if S.single_tile:
        cluster_sum.stand_by(S)
    else:
        await_previous_kernel(True)
        if S.counted:
            zero_unused(groups, zeroed, target, group_stride, S)
        barriers.await_phase(free(S.stages, S), index)
        ticket = read_ticket(index, S)
        while ticket.steps > 0:
            store_tile(ticket, target_of_group(target, ticket.group, group_stride), S)
            warp_memory.converge()
            barriers.arrive(full(S.stages, S), True)
            index += 1
            progress = issue_tickets(work, groups, target.half, progress, index, scratch, S)
            barriers.await_phase(free(S.stages, S), index & 1)
            ticket = read_ticket(index, S)


@gluon.jit
def tiled_fp8(
    maps: gl.tuple, x: Operand, w: Operand, groups: Groups, width: gl.tensor, settled: gl.tensor,
    work: Work, target: Target, group_stride: gl.tensor, zeroed: gl.tensor, scratch: gl.tuple, FINISH: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """`maps` are x's and the weight's, each followed by the one for its last rows."""
    # As Gluon's largest buffer this starts shared memory, where the other warps address it directly.
    memory = gl.allocate_shared_memory(gl.int8, [S.shared_bytes // 1024, 8, 128], gl.NVMMASharedLayout(128, 8, 2))
    barriers.create(full(0, S), S.stages + 1, 2)
    barriers.create(free(0, S), S.stages + 1, S.warps)
    barriers.create(issued(0, S), S.tickets, 2)
    barriers.fence_proxies()
    gl.warp_specialize(
        [
            (_multiply, (memory, work, target, group_stride, scratch, FINISH, S)),
            (_schedule_and_store, (work, groups, zeroed, target, group_stride, scratch, S)),
            (load, (x if S.gathers else (), w, width, settled, gl.constexpr(1), S)),
            (load, (x if S.gathers else (), x, width, settled, gl.constexpr(0), S)),
        ],
        [2, 1, 1],
        [S.helper_registers, S.helper_registers, S.helper_registers],
    )

"""A ring of shared-memory stages between loading warps and multiplying warps.

Each side walks the ring with a cursor of its own: (stage, phase). The barriers that free stages are plain PTX,
because Gluon's arrival stops all of a partition's warps, twice.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def make_ring(STAGES: gl.constexpr, LOADERS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    # Padded, because Gluon's allocation comes next and must start on 1024 bytes.
    free = gl.inline_asm_elementwise(
        "{ .shared .align 1024 .b8 free_barriers[1024]; mov.u32 $0, free_barriers; }", "=r", [], gl.int32, False, 1
    )
    thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p mbarrier.init.shared.b64 [$1], $3; }",
        "=r,r,r,r", [free + 8 * thread, (thread < STAGES).to(gl.int32), gl.to_tensor(READERS)], gl.int32, False, 1,
    )  # fmt: skip
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), LOADERS)
    return full, free


@gluon.jit
def first_cursor(STAGE: gl.constexpr) -> gl.tuple:
    return gl.to_tensor(STAGE), gl.to_tensor(0)


@gluon.jit
def advance(ring: gl.tuple, cursor: gl.tuple, STRIDE: gl.constexpr) -> gl.tuple:
    wraps = cursor[0] >= ring[0].shape[0] - STRIDE
    return cursor[0] + gl.where(wraps, STRIDE - ring[0].shape[0], STRIDE), cursor[1] ^ wraps.to(gl.int32)


@gluon.jit
def claim(ring: gl.tuple, cursor: gl.tuple) -> gl.shared_memory_descriptor:
    """Wait until a stage is free. Each loader then tells the barrier that this returns how many bytes to expect."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni again; }",
        "=r,r,r", [ring[1] + 8 * cursor[0], cursor[1] ^ 1], gl.int32, False, 1,
    )  # fmt: skip
    return ring[0].index(cursor[0])


@gluon.jit
def await_stage(ring: gl.tuple, cursor: gl.tuple) -> None:
    mbarrier.wait(ring[0].index(cursor[0]), cursor[1])


@gluon.jit
def release(ring: gl.tuple, cursor: gl.tuple, BEHIND: gl.constexpr, condition: gl.tensor) -> None:
    """Free the stage that is BEHIND stages before the cursor. Every reading warp calls this."""
    stage = cursor[0] + gl.where(cursor[0] < BEHIND, ring[0].shape[0] - BEHIND, -BEHIND)
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, -1; setp.ne.and.b32 p, $2, 0, p; @p mbarrier.arrive.shared.b64 _, [$1]; }",
        "=r,r,r", [ring[1] + 8 * stage, gl.to_tensor(condition).to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip

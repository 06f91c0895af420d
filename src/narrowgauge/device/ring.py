"""A ring of shared-memory stages between loading warps and multiplying warps.

Each side walks the ring with a cursor of its own: (stage, phase). TMA needs the barriers that it fills to be Gluon's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import barriers


@gluon.jit
def make_ring(STAGES: gl.constexpr, LOADERS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    # Padded, because Gluon's allocation comes next and must start on 1024 bytes.
    free = gl.inline_asm_elementwise(
        "{ .shared .align 1024 .b8 free_barriers[1024]; mov.u32 $0, free_barriers; }", "=r", [], gl.int32, False, 1
    )
    barriers.create(free, STAGES, READERS)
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
    barriers.await_phase(ring[1] + 8 * cursor[0], cursor[1] ^ 1)
    return ring[0].index(cursor[0])


@gluon.jit
def await_stage(ring: gl.tuple, cursor: gl.tuple) -> None:
    mbarrier.wait(ring[0].index(cursor[0]), cursor[1])


@gluon.jit
def release(ring: gl.tuple, cursor: gl.tuple, BEHIND: gl.constexpr, condition: gl.tensor) -> None:
    """Free the stage that is BEHIND stages before the cursor. Every reading warp calls this."""
    stage = cursor[0] + gl.where(cursor[0] < BEHIND, ring[0].shape[0] - BEHIND, -BEHIND)
    barriers.arrive(ring[1] + 8 * stage, condition)

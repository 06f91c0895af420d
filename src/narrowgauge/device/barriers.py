"""Barriers in shared memory, by address. Gluon's own arrival stops all of a partition's warps, twice."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import execute


@gluon.jit
def thread_index() -> gl.tensor:
    """Within the partition."""
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.constexpr_function
def _each_text(instruction: str, count: int) -> str:
    """One thread does them all. Given an address for each lane, ptxas loops over those, at 30 ns a turn."""
    each = "".join(f"{instruction.format(f'[$1 + {8 * index}]')};" for index in range(count))
    return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p bra done; {each} done: }}"


@gluon.jit
def create(first: gl.tensor, COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> None:
    """So many neighbouring barriers, of 8 bytes each."""
    TEXT: gl.constexpr = _each_text("mbarrier.init.shared.b64 {}, $3", COUNT)
    gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [first, thread_index(), gl.to_tensor(ARRIVALS)], gl.int32, False, 1)


@gluon.jit
def fence_proxies() -> None:
    """Show TMA and wgmma what was written to shared memory in any other way, new barriers included."""
    execute("fence.proxy.async.shared::cta;")


@gluon.jit
def destroy(first: gl.tensor, COUNT: gl.constexpr) -> None:
    TEXT: gl.constexpr = _each_text("mbarrier.inval.shared.b64 {}", COUNT)
    gl.inline_asm_elementwise(TEXT, "=r,r,r", [first, thread_index()], gl.int32, False, 1)


@gluon.jit
def await_phase(barrier: gl.tensor, phase: gl.tensor) -> None:
    """A new barrier counts as having completed phase 1."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni again; }",
        "=r,r,r", [barrier, phase], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def arrive(barrier: gl.tensor, condition: gl.tensor) -> None:
    """Once for each warp."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, -1; setp.ne.and.b32 p, $2, 0, p; @p mbarrier.arrive.shared.b64 _, [$1]; }",
        "=r,r,r", [barrier, gl.to_tensor(condition).to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip


@gluon.constexpr_function
def _after_copies_text(asynchronous: bool) -> str:
    return "cp.async.mbarrier.arrive.noinc.shared.b64 [$1];" if asynchronous else "mbarrier.arrive.shared.b64 _, [$1];"


@gluon.jit
def arrive_after_copies(barrier: gl.tensor, ASYNCHRONOUS: gl.constexpr) -> None:
    """Once for each thread, when what it has copied is there: by cp.async, or else by ordinary stores."""
    gl.inline_asm_elementwise(_after_copies_text(ASYNCHRONOUS), "=r,r", [barrier], gl.int32, False, 1)


@gluon.jit
def include_copies(barrier: gl.tensor, active: gl.tensor) -> None:
    """The phase now also waits for the cp.async copies of this warp's `active` lanes. That is no arrival."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.mbarrier.arrive.shared.b64 [$1]; bar.warp.sync -1; }",
        "=r,r,r", [barrier, gl.to_tensor(active).to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def arrive_expecting(barrier: gl.tensor, nbytes: gl.tensor) -> None:
    """Once for each warp. The phase also waits for so many bytes from TMA."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2; }",
        "=r,r,r", [barrier, gl.to_tensor(nbytes)], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    """Round a ring."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ gl.to_tensor(wraps).to(gl.int32)

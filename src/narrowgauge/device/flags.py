"""A warp tells one warp of another block that its writes to global memory are ready. See `runtime.scratch`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def raise_flag(flag: gl.tensor, raised: gl.tensor) -> None:
    """All lanes give the same address."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 lane; mov.u32 lane, %laneid; setp.eq.u32 p, lane, 0;"
        "bar.warp.sync -1; @p st.release.gpu.global.b64 [$1], $2; }",
        "=r,l,l", [flag, raised], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def draw(counter: gl.tensor, raised: gl.tensor, draws: gl.tensor) -> gl.tensor:
    """The next number, of so many `draws` in all. The counter is a flag that one block raises, and the last lowers."""
    number = gl.to_tensor(-1).to(gl.int64)
    while number.to(gl.uint64) >= draws.to(gl.uint64):
        number = gl.atomic_add(counter, 1, sem="relaxed") - raised
    gl.store(counter, 0, number == draws - 1)
    return number.to(gl.int32)


@gluon.jit
def await_flag(flag: gl.tensor, raised: gl.tensor, active: gl.tensor) -> None:
    """And lower it. Each `active` lane may have another."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p, q; .reg .b64 seen; setp.ne.b32 q, $3, 0; mov.b64 seen, $2;"
        "again: @q ld.acquire.gpu.global.b64 seen, [$1]; setp.ne.b64 p, seen, $2; @p bra again;"
        "bar.warp.sync -1; @q st.relaxed.gpu.global.b64 [$1], 0; }",
        "=r,l,l,r", [flag, raised, gl.to_tensor(active).to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip

"""Summing a tile across the teams of a block and the blocks of a cluster, in a fixed order, through shared memory.

Gluon has no remote shared memory in every supported release, so this addresses it directly. It takes over the
block's whole allocation, which is sound only as a kernel's last act: the ring is drained, and no layout is converted.

A team calls `publish`, `gather` and `leave`, or makes the first two from their parts. Other warps call `stand_by`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import execute, shared_base


@gluon.jit
def _meet_cluster() -> None:
    execute("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.constexpr_function
def _meet_teams_text(warps: int) -> str:
    return f"bar.sync 15, {32 * warps};"  # Triton numbers its barriers from 0


@gluon.jit
def meet_teams(S: gl.constexpr) -> None:
    execute(_meet_teams_text(S.summing_warps))


@gluon.jit
def announce(S: gl.constexpr) -> None:
    """That this block's sums are in place. It returns once all blocks' are."""
    if S.cluster > 1:
        execute("fence.release.sync_restrict::shared::cta.cluster;")  # a plain release also waits for global memory
        _meet_cluster()
    else:
        meet_teams(S)


@gluon.jit
def load_remote(addresses: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    """Floats of one of the cluster's blocks. Each thread must hold four neighbours."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 a; mapa.shared::cluster.u32 a, $4, $8; ld.shared::cluster.v4.f32 {$0, $1, $2, $3}, [a]; }",
        "=f,=f,=f,=f,r,r,r,r,r,r,r,r", [addresses, gl.to_tensor(BLOCK)], gl.float32, False, 4,
    )  # fmt: skip


@gluon.jit
def _addresses(TEAM: gl.constexpr, tokens: gl.tensor, features: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Both halves of a feature lie together. The padding spreads a warp's stores over all banks."""
    return shared_base() + (TEAM * S.tokens + tokens[:, None]) * (64 * S.strips + 16) + features[None, :] * 8


@gluon.jit
def publish(halves: gl.tuple, TEAM: gl.constexpr, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = halves[0].type.layout
    tokens = gl.arange(0, S.tokens, gl.SliceLayout(1, LAYOUT))
    addresses = _addresses(TEAM, tokens, gl.arange(0, 8 * S.strips, gl.SliceLayout(0, LAYOUT)), S)
    meet_teams(S)  # other warps may still be reading the ring
    gl.inline_asm_elementwise(
        "st.shared.v2.f32 [$1], {$2, $3};", "=r,r,f,f", [addresses, halves[0], halves[1]], gl.int32, False, 1
    )
    announce(S)


@gluon.jit
def gather(tokens: gl.tensor, features: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Both halves' totals. Each thread must hold features in pairs."""
    first, second = 0.0, 0.0
    for part in gl.static_range(S.cluster * S.teams):
        loaded = gl.inline_asm_elementwise(
            "{ .reg .b32 a; mapa.shared::cluster.u32 a, $4, $6; ld.shared::cluster.v4.f32 {$0, $2, $1, $3}, [a]; }",
            "=f,=f,=f,=f,r,r,r,r",
            [_addresses(part % S.teams, tokens, features, S), gl.to_tensor(part // S.teams)],
            (gl.float32, gl.float32), False, 2,
        )  # fmt: skip
        first += loaded[0]
        second += loaded[1]
    return first, second


@gluon.jit
def leave(S: gl.constexpr) -> None:
    """No block may end while another still reads its memory."""
    if S.cluster > 1:
        _meet_cluster()


@gluon.jit
def stand_by(S: gl.constexpr) -> None:
    """A cluster's barrier counts every warp."""
    leave(S)
    leave(S)

"""A step's two products by wgmma, for 64 or more queries of a 16-bit cache.

The tensor cores read a stage in place, once for four warps. Queries lie along M, so tensors are turned on the way in
and out, which only renames registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...runtime.compat import await_products


@gluon.constexpr_function
def state_layout(warps: int) -> gl.BlockedLayout:
    """[warp, token or channel, query]"""
    return gl.BlockedLayout([1, 2, 1], [1, 4, 8], [warps, 1, 1], [1, 2, 0])


@gluon.constexpr_function
def mma_layout(warps: int, columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def _as_matrix(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    matrix = values.permute(0, 2, 1).reshape([16 * values.shape[0], values.shape[1]])
    return gl.convert_layout(matrix, LAYOUT, assert_trivial=True)


@gluon.jit
def _as_state(matrix: gl.tensor, S: gl.constexpr) -> gl.tensor:
    values = matrix.reshape([S.warps, 16, matrix.shape[1]]).permute(0, 2, 1)
    return gl.convert_layout(values, state_layout(S.warps), assert_trivial=True)


@gluon.jit
def declare_tiles(DTYPE: gl.constexpr, S: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each stage's K and V, and then the queries. As Gluon's largest buffer this starts shared memory, as they do."""
    return gl.allocate_shared_memory(DTYPE, [2 * S.stages + 1, S.tokens, S.padded], gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def start_scores(tiles: gl.shared_memory_descriptor, stage: gl.tensor, S: gl.constexpr) -> gl.base_value:
    """Queries stay in shared memory: ptxas overwrites a register operand even if a loop's next round needs it."""
    queries, keys = tiles.index(2 * S.stages).slice(0, S.rows), tiles.index(2 * stage)
    unused = gl.zeros([S.rows, S.tokens], gl.float32, mma_layout(S.warps, S.tokens))
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def start_sums(
    tiles: gl.shared_memory_descriptor, weights: gl.tensor, sums: gl.tensor, stage: gl.tensor, S: gl.constexpr
) -> gl.base_value:
    MMA: gl.constexpr = mma_layout(S.warps, S.padded)
    operand = _as_matrix(weights, gl.DotOperandLayout(0, MMA, 2))
    return warpgroup_mma(operand, tiles.index(2 * stage + 1), _as_matrix(sums, MMA), is_async=True)


@gluon.jit
def await_product(started: gl.base_value, S: gl.constexpr) -> gl.tensor:
    return _as_state(await_products(0, (started,)), S)

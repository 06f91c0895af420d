"""A step's two products by wgmma, for 64 or more queries of a 16-bit cache.

The tensor cores read a stage in place, once for four warps. Queries lie along M, so tensors are turned on the way in
and out, which only renames registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait


@gluon.constexpr_function
def state_layout(warps: int) -> gl.BlockedLayout:
    """[warp, token or channel, query]"""
    return gl.BlockedLayout([1, 2, 1], [1, 4, 8], [warps, 1, 1], [1, 2, 0])


@gluon.constexpr_function
def _mma(warps: int, columns: int) -> gl.NVMMADistributedLayout:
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
def _side(stage: gl.tensor, SIDE: gl.constexpr, DTYPE: gl.constexpr, S: gl.constexpr) -> gl.shared_memory_descriptor:
    """As Gluon's only live buffer this starts shared memory, which is where the ring is."""
    ring = gl.allocate_shared_memory(DTYPE, [2 * S.stages, S.tokens, S.padded], gl.NVMMASharedLayout(128, 16, 2))
    return ring.index(2 * stage + SIDE)


@gluon.jit
def start_scores(queries: gl.tensor, stage: gl.tensor, S: gl.constexpr) -> gl.base_value:
    MMA: gl.constexpr = _mma(S.warps, S.tokens)
    keys, unused = _side(stage, 0, queries.dtype, S), gl.zeros([16 * S.warps, S.tokens], gl.float32, MMA)
    operand = _as_matrix(queries, gl.DotOperandLayout(0, MMA, 2))
    return warpgroup_mma(operand, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def await_scores(started: gl.base_value, S: gl.constexpr) -> gl.tensor:
    return _as_state(warpgroup_mma_wait(0, (started,)), S)


@gluon.jit
def weigh(weights: gl.tensor, sums: gl.tensor, stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    MMA: gl.constexpr = _mma(S.warps, S.padded)
    operand = _as_matrix(weights, gl.DotOperandLayout(0, MMA, 2))
    return _as_state(warpgroup_mma(operand, _side(stage, 1, weights.dtype, S), _as_matrix(sums, MMA)), S)

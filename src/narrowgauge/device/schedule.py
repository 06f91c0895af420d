"""Which steps of which output tiles a block works on. A *segment* is a run of steps along K in one tile.

If tiles are few, each block of a cluster takes an equal share of one tile. Otherwise blocks are persistent: the steps
of the first `shared_tiles` tiles are dealt out evenly (stream-K), and the other tiles go round whole.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .arguments import Work


@gluon.jit
def block_rank() -> gl.tensor:
    """Reversed, so that a block only ever waits for blocks that were started before it."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _first_shared_step(work: Work, rank: gl.tensor) -> gl.tensor:
    return rank * (work.shared_tiles * work.steps) // gl.num_programs(0)


@gluon.jit
def last_rank(work: Work, tile: gl.tensor) -> gl.tensor:
    """Of the block that has a shared tile's last step."""
    return ((tile + 1) * gl.num_programs(0) * work.steps - 1) // gl.maximum(work.shared_tiles * work.steps, 1)


@gluon.jit
def _shared_span(work: Work) -> gl.tuple:
    begin, end = _first_shared_step(work, block_rank()), _first_shared_step(work, block_rank() + 1)
    return begin, end, gl.where(end > begin, (end - 1) // work.steps - begin // work.steps + 1, 0)


@gluon.jit
def count_segments(work: Work, S: gl.constexpr) -> gl.tensor:
    if S.single_tile:
        return 1
    else:
        whole_tiles = work.token_tiles * work.weight_tiles - work.shared_tiles
        count = gl.cdiv(whole_tiles - gl.program_id(0), gl.num_programs(0))
        return count + _shared_span(work)[2] if S.stream else count


@gluon.jit
def segment(work: Work, index: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """(tile, first step, end step)."""
    if S.single_tile:
        share = gl.program_id(0) % S.cluster
        return gl.program_id(0) // S.cluster, share * work.steps // S.cluster, (share + 1) * work.steps // S.cluster
    elif S.stream:
        begin, end, shared = _shared_span(work)
        whole = index >= shared
        own_tile = work.shared_tiles + (index - shared) * gl.num_programs(0) + gl.program_id(0)
        tile = gl.where(whole, own_tile, begin // work.steps + index)
        first = gl.where(whole, 0, gl.maximum(begin - tile * work.steps, 0))
        return tile, first, gl.where(whole, work.steps, gl.minimum(end - tile * work.steps, work.steps))
    else:
        return index * gl.num_programs(0) + gl.program_id(0), gl.to_tensor(0), work.steps


@gluon.jit
def locate(work: Work, tile: gl.tensor, token_tiles: gl.tensor) -> gl.tuple:
    """Which of so many token tiles, and which weight tile."""
    first = tile // (work.band * work.weight_tiles) * work.band
    height, within = gl.minimum(token_tiles - first, work.band), tile - first * work.weight_tiles
    return first + within % height, within // height


@gluon.jit
def whole_tiles_first(work: Work, index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Reorders a block's segments. Stream-K puts blocks out of step, and after that they read L2 more slowly."""
    return (index + _shared_span(work)[2]) % count_segments(work, S) if S.stream else index

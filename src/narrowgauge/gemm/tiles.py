"""Where the tiles of the `many_rows` kernel lie. For experts, a small kernel first lists their tiles of tokens."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.arguments import Groups, Work
from ..device.groups import count_all, find_group
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.schedule import locate


class Experts(NamedTuple):
    tiles: Any  # their number, and then each one's expert, first token and end
    strips: Any  # of an expert
    fresh: Any  # whether the previous kernel may still be writing the tiles
    gather: Any
    x: Any  # as a matrix, for the gather


@gluon.jit
def list_tiles(groups: Groups, tokens: gl.tensor, tiles: gl.tensor, S: gl.constexpr) -> None:
    """An expert's tokens are spread evenly over its tiles, so that each can take a narrower product."""
    admit_next_kernel(True)
    await_previous_kernel(True)
    index = gl.program_id(0)
    if index == 0:
        gl.store(tiles, count_all(groups, tokens, True)[0])
    group = find_group(groups, index, tokens, True)
    if group.rows > 0:
        each = gl.cdiv(group.rows, gl.cdiv(group.rows, tokens))
        before = (index - group.first_tile) * each
        gl.store(tiles + 3 * index + 1, group.number)
        gl.store(tiles + 3 * index + 2, group.first_row + before)
        gl.store(tiles + 3 * index + 3, group.first_row + gl.minimum(before + each, group.rows))


@gluon.jit
def count_tiles(work: Work, experts: Experts) -> Work:
    if len(experts):
        if experts.fresh != 0:
            await_previous_kernel(True)
        return Work(gl.load(experts.tiles), *work[1:])
    else:
        return work


@gluon.jit
def place(work: Work, tile: gl.tensor, experts: Experts, S: gl.constexpr) -> gl.tuple:
    """The tile's first token and their end, the first strip that it loads, the first that it stores, and its expert.

    TMA is several times slower past a tensor's edge. So tokens are spread evenly over their tiles, and the weight's
    last tile steps back over strips that its neighbour stores.
    """
    token_tile, weight_tile = locate(work, tile, work.token_tiles)
    own = weight_tile * S.strips
    if len(experts):
        entry = experts.tiles + 3 * token_tile
        return gl.load(entry + 2), gl.load(entry + 3), gl.minimum(own, work.last_strip), own, gl.load(entry + 1)
    else:
        token = token_tile * work.tile_tokens
        return token, token + work.tile_tokens, gl.minimum(own, work.last_strip), own, gl.to_tensor(0)

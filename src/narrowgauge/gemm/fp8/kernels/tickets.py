"""The wgmma kernel's schedule, as a run of tickets. They take so long to work out that it is done well ahead."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.arguments import Groups, Work
from ....device.flags import draw
from ....device.groups import await_groups, count_all, find_group, tile_rows
from ....device.overlap import await_previous_kernel
from ....device.schedule import count_segments, locate, segment, whole_tiles_first
from .signals import Ticket, write_ticket


@gluon.jit
def count_tiles(work: Work, groups: Groups, S: gl.constexpr) -> Work:
    await_groups(groups, True)
    if S.counted:
        return Work(count_all(groups, S.dealt[0], S.formats.packed)[0], *work[1:])
    else:
        return work


@gluon.jit
def _deal(
    work: Work, groups: Groups, features: gl.tensor, part: gl.tuple, last: gl.tensor, written: gl.tensor,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The tickets for one of this block's turns, which is a `schedule.segment`.

    A group may end in half a tile, and blocks that were dealt many of those would idle. So `paired` tiles are dealt as
    half their tokens by twice their features. Two such neighbours trade halves, and one that is alone makes two halves.
    """
    tile, first, end = part
    group = find_group(groups, tile // work.weight_tiles, S.dealt[0], S.formats.packed)
    token_tile, weight_tile = locate(work, tile - group.first_tile * work.weight_tiles, gl.cdiv(group.rows, S.dealt[0]))
    if S.ragged:
        depth = find_group(groups.depths, group.number, 128, True, BY_INDEX=True)
        first, end = depth.first_tile, depth.first_tile + gl.maximum(gl.cdiv(depth.rows, 128), 1)
        tile = 8 * depth.first_sector + 4 * (end - first) - gl.cdiv(depth.rows, 32)
    if S.paired:
        token_tile, weight_tile = token_tile // 2, 2 * weight_tile + token_tile % 2
    token, token_end = tile_rows(group, group.first_tile + token_tile, S.tokens)
    feature = weight_tile * S.width
    feature_end = feature + S.width
    if S.paired:
        feature_end = gl.minimum(feature_end + gl.where(token_end - token > S.dealt[0], 0, S.width), features)
    while feature < feature_end:
        admit_step = gl.where(last & (feature + S.width >= feature_end), gl.maximum(end - first - work.lead, 0), -1)
        if S.ragged:
            admit_step = gl.where(work.lead < 0, 0, admit_step)
        ticket = Ticket(end - first, token, token_end, first, group.number, feature, tile, admit_step)
        write_ticket(written, ticket, S)
        feature, written = feature + S.width, written + 1
    return written


@gluon.jit
def _next_segment(work: Work, turn: gl.tensor, scratch: gl.tuple, S: gl.constexpr) -> gl.tuple:
    """The segment, whether there is one, and whether it is likely the block's last."""
    if S.draws:
        tile, tiles = gl.program_id(0), work.token_tiles * work.weight_tiles
        if turn > 0:
            await_previous_kernel(True)
            tile = gl.num_programs(0) + draw(scratch[1], scratch[2], tiles)
        return (tile, gl.to_tensor(0), work.steps), tile < tiles, tile + gl.num_programs(0) >= tiles
    else:
        turns = count_segments(work, S)
        return segment(work, whole_tiles_first(work, turn, S), S), turn < turns, turn == turns - 1


@gluon.jit
def issue_tickets(
    work: Work, groups: Groups, features: gl.tensor, progress: gl.tuple, stored: gl.tensor, scratch: gl.tuple,
    S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Enough to keep the ring full once so many tiles are `stored`. `progress` counts turns and tickets."""
    turn, written = progress
    ahead = S.stages + gl.minimum(2 * work.steps, 8)  # steps, to last through the next store
    while ((written - stored - 1) * work.steps < ahead) & (turn >= 0):
        part, real, last = _next_segment(work, turn, scratch, S)
        if real:
            turn, written = turn + 1, _deal(work, groups, features, part, last, written, S)
            if S.draws and part[0] == 0:
                await_previous_kernel(True)
                gl.store(scratch[1], scratch[2])
        else:
            write_ticket(written, Ticket(*(gl.to_tensor(0),) * 8), S)
            turn = -1
    return turn, written

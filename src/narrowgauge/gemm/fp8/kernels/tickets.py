"""The wgmma kernel's schedule, as a run of tickets. They take so long to work out that it is done well ahead."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.arguments import Groups, Work
from ....device.groups import count_all, find_group
from ....device.overlap import await_previous_kernel
from ....device.schedule import count_segments, locate, segment, whole_tiles_first
from .signals import Ticket, write_ticket


@gluon.jit
def count_tiles(work: Work, groups: Groups, S: gl.constexpr) -> Work:
    if S.counted:
        await_previous_kernel(True)
        return Work(count_all(groups, S.dealt[0], S.formats.packed)[0], *work[1:])
    else:
        return work


@gluon.jit
def _deal(
    work: Work, groups: Groups, features: gl.tensor, index: gl.tensor, last: gl.tensor, written: gl.tensor,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The tickets for one of this block's turns.

    A group may end in half a tile, and blocks that were dealt many of those would idle. So `paired` tiles are dealt as
    half their tokens by twice their features. Two such neighbours trade halves, and one that is alone makes two halves.
    """
    tile, first, end = segment(work, whole_tiles_first(work, index, S), S)
    group, first_tile, first_row, count = find_group(groups, tile // work.weight_tiles, S.dealt[0], S.formats.packed)
    token_tile, weight_tile = locate(work, tile - first_tile * work.weight_tiles, gl.cdiv(count, S.dealt[0]))
    if S.paired:
        token_tile, weight_tile = token_tile // 2, 2 * weight_tile + token_tile % 2
    token, feature = first_row + token_tile * S.tokens, weight_tile * S.width
    token_end = gl.minimum(token + S.tokens, first_row + count)
    feature_end = feature + S.width
    if S.paired:
        feature_end = gl.minimum(feature_end + gl.where(token_end - token > S.dealt[0], 0, S.width), features)
    while feature < feature_end:
        admit_step = gl.where(last & (feature + S.width >= feature_end), gl.maximum(end - first - work.lead, 0), -1)
        write_ticket(written, Ticket(end - first, token, token_end, first, group, feature, tile, admit_step), S)
        feature, written = feature + S.width, written + 1
    return written


@gluon.jit
def issue_tickets(
    work: Work, groups: Groups, features: gl.tensor, progress: gl.tuple, stored: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    """Enough to keep the ring full once so many tiles are `stored`. `progress` counts turns and tickets."""
    index, written = progress
    turns = count_segments(work, S)
    while ((written - stored - 3) * work.steps < S.stages) & (index <= turns):
        if index < turns:
            written = _deal(work, groups, features, index, index == turns - 1, written, S)
        else:
            write_ticket(written, Ticket(*(gl.to_tensor(0),) * 8), S)
        index += 1
    return index, written

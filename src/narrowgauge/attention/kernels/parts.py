"""How MLA's blocks finish. Its parts are too large for one block to merge many, so a second kernel does: `combine`.

A block has two slots of scratch memory: for a tile that began before its run, and for one that goes on after it. It
leaves a *note* of the latter. A slot holds rows of values, and then each row's log and factor.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.merge import as_part
from ...device.ptx import unhoisted
from ...device.schedule import block_rank
from ...device.views import axis_beside, below, store_column
from .arguments import Batch, Results
from .halves import fitted
from .queries import identify
from .results import write_results
from .schedule import Segment
from .teams import merge_teams
from .tokens import largest_bits


@gluon.jit
def find_part(slots: gl.tensor, rank: gl.tensor, is_first: gl.tensor, row: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """A row's values, and its two numbers."""
    slot = slots + (2 * rank + is_first.to(gl.int32)) * S.slot_floats
    values = slot.to(gl.pointer_type(gl.float16)) if S.half_parts else slot
    return gl.multiple_of(values + row * S.padded, [16, 16, 16]), slot + (S.slot_floats - 2 * S.held_rows + 2 * row)


@gluon.jit
def _live_rows(segment: Segment, S: gl.constexpr) -> gl.tensor:
    return gl.minimum(segment.request.count * S.group - segment.tile * S.rows, S.rows)


@gluon.jit
def note_split(segment: Segment, scratch: gl.tuple, S: gl.constexpr) -> None:
    """Each segment overwrites the note, and a tile that goes on after the run is in its last one."""
    split = (segment.first < segment.last) & (segment.before == 0) & (segment.after > 0)
    sizes = gl.where(split, (segment.after + 1) << 8 | _live_rows(segment, S), 0)
    first_query = segment.request.first * S.group + segment.tile * S.rows
    gl.store(scratch[1] + block_rank(), sizes.to(gl.int64) << 32 | first_query.to(gl.uint32).to(gl.int64))


@gluon.jit
def read_notes(notes: gl.tensor, real: gl.tensor) -> gl.tuple:
    """Of each split tile: its parts, its rows, and the number of its first query among those of its head."""
    note = gl.load(notes, real, 0)
    sizes = (note >> 32).to(gl.int32)
    return sizes >> 8, sizes & 255, note.to(gl.int32)


@gluon.jit
def _leave_part(total: gl.tuple, place: gl.tuple, live: gl.tensor, S: gl.constexpr) -> None:
    values, logs = as_part(total, 1.0)
    if S.half_parts:
        values, factor = fitted(values, largest_bits(values))
        store_column(place[1] + 1, factor, live)
    gl.store(place[0] + axis_beside(live, 2, S.padded), values, live)
    store_column(place[1], logs, live)


@gluon.jit
def finish_or_leave(
    results: Results, batch: Batch, segment: Segment, kv_head: gl.tensor, scratch: gl.tuple, S: gl.constexpr
) -> None:
    for first in range(0, _live_rows(segment, S), S.merged_rows):
        total = merge_teams(first, S)
        row = first + axis_beside(total[2], 1, S.merged_rows)
        token, head, live = identify(segment, row, unhoisted(kv_head), S)
        if segment.before + segment.after == 0:
            write_results(total, results, (token, head), 0, live, below(segment.request.row, batch.rows), S)
        else:
            _leave_part(total, find_part(scratch[0], block_rank(), segment.before == 0, row, S), live, S)

"""From a row's positions to pages. Any index may be garbage, so a page counts only once `is_held` has passed it.

A load returns only after all the copies that its processor started before it. So the main loop loads no pages: each
stage's copies *relay* those that the stage needs next, to a word of shared memory for each thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.arguments import View
from ...device.ptx import shared_base
from ...device.views import axis_beside, below, cell, moved
from .arguments import Batch, Cache, Tables
from .rows import Request, old_tokens, read_offsets


@gluon.jit
def _entry(table: View, rows: gl.tensor, entries: gl.tensor) -> gl.tensor:
    start = table.start if len(table.strides) == 1 else moved(table.start, rows, table.strides[0])
    return moved(start, entries, table.strides[len(table.strides) - 1])


@gluon.jit
def _find_entries(
    tables: Tables, rows: gl.tensor, offsets: gl.tuple, positions: gl.tensor, known: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    """In each table, and whether they may be read."""
    entries = (positions.to(gl.uint32) // S.page_size).to(gl.int32)
    if len(offsets):
        entries += offsets[0]
        known &= (entries >= 0) & (entries < gl.minimum(offsets[1], tables.entries))
    pointers: gl.tuple = ()
    for table in gl.static_range(len(tables.pages)):
        pointers += (_entry(tables.pages[table], rows, entries),)
    return pointers, known


@gluon.jit
def find_pages(tables: Tables, batch: Batch, request: Request, positions: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Of K and of V. Without beams, nothing here waits for them."""
    rows, offsets, known = request.row, request.page_offsets, positions < request.length
    if len(tables.beams) and not S.prefix:
        own = request.row % tables.beam_width
        old = positions < old_tokens(request) if S.appends else known
        beams = gl.load(cell(tables.beams, (request.row // tables.beam_width, own, positions)), old, own)
        rows, known = request.row - own + beams.to(gl.int32), known & below(beams, tables.beam_width)
        offsets = read_offsets(batch.page_offsets, batch.rows, rows, rows + 1)
    if not len(tables.pages):
        pages = gl.where(known, rows, -1)
        return pages, pages
    else:
        pointers, known = _find_entries(tables, rows, offsets, positions, known, S)
        pages = gl.load(pointers[0], known, -1)
        return pages, gl.load(pointers[1], known, -1) if len(pointers) > 1 else pages


@gluon.jit
def _relay_word(positions: gl.tensor, stage: gl.tensor, TABLE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    thread = axis_beside(positions, 0, S.warps) * 32 + axis_beside(positions, 2, 32)
    return shared_base() + S.relay_offset + 8 * (thread + (stage * S.relayed + TABLE) * 32 * S.warps)


@gluon.jit
def relay_pages(tables: Tables, request: Request, positions: gl.tensor, stage: gl.tensor, S: gl.constexpr) -> None:
    known = positions < request.length
    pointers, known = _find_entries(tables, request.row, request.page_offsets, positions, known, S)
    for table in gl.static_range(S.relayed):
        word = _relay_word(positions, stage, table, S)
        warp_memory.copy(word, pointers[table], known, True, pointers[table].dtype.element_ty.primitive_bitwidth // 8)


@gluon.jit
def read_relayed(tables: Tables, request: Request, positions: gl.tensor, stage: gl.tensor, S: gl.constexpr) -> gl.tuple:
    known = positions < request.length
    pointers, known = _find_entries(tables, request.row, request.page_offsets, positions, known, S)
    pages: gl.tuple = ()
    for table in gl.static_range(S.relayed):
        word, fits = _relay_word(positions, stage, table, S), known
        if pointers[table].dtype.element_ty == gl.int64:
            fits &= warp_memory.load(word + 4, gl.int32, 1) == 0
        pages += (gl.where(fits, warp_memory.load(word, gl.int32, 1), -1),)
    return pages[0], pages[S.relayed - 1]


@gluon.jit
def is_held(cache: Cache, pages: gl.tuple) -> gl.tensor:
    return below(pages[0], cache.pages) & below(pages[1], cache.pages)


@gluon.jit
def within_page(positions: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return (positions.to(gl.uint32) % S.page_size).to(gl.int32) if S.page_size else positions

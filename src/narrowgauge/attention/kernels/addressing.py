"""From a row's positions to pages. Any index may be garbage, so a page counts only once `is_held` has passed it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.views import below, cell, moved
from .arguments import Cache, Tables
from .schedule import Request


@gluon.jit
def _read_table(table: View, rows: gl.tensor, entries: gl.tensor, known: gl.tensor) -> gl.tensor:
    return gl.load(moved(moved(table.start, rows, table.strides[0]), entries, table.strides[1]), known, -1)


@gluon.jit
def find_pages(tables: Tables, request: Request, positions: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Of K and of V. Nothing here waits for them, so a loop can ask early."""
    rows, known = request.row, positions < request.length
    if len(tables.beams) and not S.prefix:
        own = request.row % tables.beam_width
        old = positions < request.length - request.count if S.appends else known
        beams = gl.load(cell(tables.beams, (request.row // tables.beam_width, own, positions)), old, own)
        rows, known = request.row - own + beams.to(gl.int32), known & below(beams, tables.beam_width)
    if not len(tables.k):
        pages = gl.where(known, rows, -1)
        return pages, pages
    else:
        entries = (positions.to(gl.uint32) // S.page_size).to(gl.int32)
        if len(tables.offsets):
            bounds = cell(tables.offsets, (rows,))
            real = known if len(rows.shape) else request.length > 0
            entries += gl.load(bounds, real, 0)
            end = gl.minimum(gl.load(bounds + tables.offsets.strides[0], real, 0), tables.entries)
            pages = gl.load(
                moved(tables.k.start, entries, tables.k.strides[0]), known & (entries >= 0) & (entries < end), -1
            )
        else:
            pages = _read_table(tables.k, rows, entries, known)
        return pages, _read_table(tables.v, rows, entries, known) if len(tables.v) else pages


@gluon.jit
def is_held(cache: Cache, pages: gl.tuple) -> gl.tensor:
    return below(pages[0], cache.pages) & below(pages[1], cache.pages)


@gluon.jit
def within_page(positions: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return (positions.to(gl.uint32) % S.page_size).to(gl.int32) if S.page_size else positions

"""Appending and RoPE as kernels of their own, for prefill."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.views import axis, axis_beside, below, cell
from .arguments import Angles, Cache
from .tokens import fetch_rotation, load_heads, rotated, row_layout, store_tokens


@gluon.jit
def _start(tokens: gl.tensor, heads: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """The token and head of each of a block's rows, and whether there is one."""
    await_previous_kernel(S.overlap)
    admit_next_kernel(S.overlap)
    row = gl.program_id(0).to(gl.int64) * S.rows + axis(1, S.rows, row_layout(S.rows, S.padded, S.warps))
    return row // heads, row % heads, row // heads < tokens


@gluon.jit
def append(
    cache: Cache, k: View, v: View, k_slots: View, v_slots: View, angles: Angles, tokens: gl.tensor, heads: gl.tensor,
    page_size: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    token, head, live = _start(tokens, heads, S)
    k_slot, v_slot = gl.load(cell(k_slots, (token,)), live, -1), gl.load(cell(v_slots, (token,)), live, -1)
    keys = rotated(fetch_rotation(cell(k, (token, head)), live, angles, token, token, S.keys))
    values = load_heads(cell(v, (token, head)), live, S)
    slots = cache.pages.to(gl.int64) * page_size
    kept = below(k_slot.to(gl.int64), slots) & below(v_slot.to(gl.int64), slots)
    places = (k_slot // page_size, k_slot % page_size, head), (v_slot // page_size, v_slot % page_size, head)
    store_tokens(cache, places, keys, values, kept, S)


@gluon.jit
def rotate(x: View, out: View, angles: Angles, tokens: gl.tensor, heads: gl.tensor, S: gl.constexpr) -> None:
    token, head, live = _start(tokens, heads, S)
    values = rotated(fetch_rotation(cell(x, (token, head)), live, angles, token, token, S))
    channel = axis_beside(values, 2, S.padded)
    gl.store(cell(out, (token, head)) + channel, values, live & (channel < S.dim))

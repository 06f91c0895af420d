"""Choosing a token from each row of logits. A block takes a *part* of a row, and the next launch joins the parts.

Top-k and top-p each keep the scores from some threshold up. A *tally* weighs the scores above 16 trial thresholds,
which settles four bits of it, so nothing is sorted and any k or p costs the same. The token is the kept one with the
best score / temperature - log(noise), which for exponential noise is a draw from their softmax.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.arguments import View
from ..device.order import ordered, unordered
from ..device.overlap import admit_next_kernel, await_previous_kernel
from ..device.views import cell


class Rows(NamedTuple):
    """What `sampler.Sampler` holds."""

    logits: Any
    marks: Any
    counts: Any
    options: Any
    vocabulary: Any


class Search(NamedTuple):
    """Where a tally leaves its weights, and the thresholds and goals that those belong to."""

    weights: Any  # [rows, parts, 16]
    state: Any  # [rows, 3]: the least of the 16 thresholds, the weight to reach, and top-k's threshold
    shift: Any  # of the four bits on trial


@gluon.jit
def _start(rows: Rows, S: gl.constexpr) -> gl.tuple:
    """The row, the part, its tokens, their scores, and 1 / temperature."""
    admit_next_kernel(S.overlap)
    parts = gl.cdiv(rows.vocabulary, S.part)
    row, part = gl.program_id(0) // parts, gl.program_id(0) % parts
    token = part * S.part + gl.arange(0, S.part, gl.BlockedLayout([8], [32], [S.warps], [0]))
    await_previous_kernel(S.overlap)
    real = token < rows.vocabulary
    score = gl.load(cell(rows.logits, (row,)) + token, real, -float("inf")).to(gl.float32)
    marks = gl.load(cell(rows.marks, (row,)) + token, real, 0)
    penalty, temperature, fewest = gl.load(rows.options), gl.load(rows.options + 1), gl.load(rows.options + 4)
    score *= gl.where(marks & 1 != 0, gl.where(score < 0, penalty, gl.div_rn(1.0, penalty)), 1.0)
    score = gl.where((marks & 2 != 0) & (gl.load(rows.counts + row) < fewest), -float("inf"), score)
    return row, part, token, score, gl.div_rn(1.0, temperature)


@gluon.jit
def _best(leaders: gl.tensor, row: gl.tensor, rows: Rows, S: gl.constexpr) -> gl.tuple:
    """The best of the parts' leaders: its score and its token. Each warp has them all, so this takes no barrier."""
    parts, part = gl.cdiv(rows.vocabulary, S.part), gl.arange(0, S.parts, gl.SliceLayout(0, _in_each_warp(S.warps, 1)))
    best = gl.max(gl.load(leaders + row * parts + part, part < parts, 0).to(gl.uint64, bitcast=True))
    return unordered((best >> 32).to(gl.uint32)), ~best.to(gl.int32)


@gluon.constexpr_function
def _in_each_warp(warps: int, vector: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, vector], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def _settle(search: Search, row: gl.tensor, rows: Rows, S: gl.constexpr) -> gl.tuple:
    """The state, with the highest of its thresholds that reached the goal."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [S.warps, 1], [1, 0])
    parts, part = gl.cdiv(rows.vocabulary, S.part), gl.arange(0, S.parts, gl.SliceLayout(1, LAYOUT))[:, None]
    trial = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))
    state = search.state + 3 * row
    least, goal, floor = gl.load(state), gl.load(state + 1).to(gl.float32, bitcast=True), gl.load(state + 2)
    weights = gl.sum(gl.load(search.weights + (row * parts + part) * 16 + trial[None, :], part < parts, 0), 0)
    goal = gl.where(goal <= 0, -goal * gl.max(weights), goal)  # a negative goal is a share of the whole
    digit = gl.max(gl.where((weights >= goal) & (weights > 0), trial, 0))
    return least + (digit << search.shift), goal, floor


@gluon.jit
def tally(rows: Rows, earlier: Search, leaders: gl.tuple, search: Search, S: gl.constexpr) -> None:
    """Given the `leaders`, weights are probabilities, for top-p. Without, they are 1, for top-k."""
    row, part, token, score, cold = _start(rows, S)
    least, goal, floor = gl.to_tensor(0), gl.to_tensor(0.0), gl.to_tensor(0)
    if len(earlier):
        least, goal, floor = _settle(earlier, row, rows, S)
    if search.shift == 28:
        least, floor = gl.to_tensor(0), least
        goal = -gl.load(rows.options + 3) if len(leaders) else gl.load(rows.options + 2)
    key = ordered(score)
    weight = gl.exp((score - _best(leaders[0], row, rows, S)[0]) * cold) if len(leaders) else 1.0
    weight = gl.where((token < rows.vocabulary) & (key >= floor.to(gl.uint32, bitcast=True)), weight, 0.0)

    LAYOUT: gl.constexpr = gl.BlockedLayout([16, 8], [1, 32], [1, S.warps], [1, 0])
    trial = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
    thresholds = (least + (trial << search.shift)).to(gl.uint32, bitcast=True)[:, None]
    key = gl.convert_layout(key, gl.SliceLayout(0, LAYOUT), assert_trivial=True)[None, :]
    weight = gl.convert_layout(weight, gl.SliceLayout(0, LAYOUT), assert_trivial=True)[None, :]
    gl.store(search.weights + gl.program_id(0) * 16 + trial, gl.sum(gl.where(key >= thresholds, weight, 0.0), 1))
    if part == 0:
        gl.store(search.state + 3 * row, least)
        gl.store(search.state + 3 * row + 1, goal.to(gl.int32, bitcast=True))
        gl.store(search.state + 3 * row + 2, floor)


@gluon.jit
def race(rows: Rows, earlier: Search, noise: View, leaders: gl.tensor, S: gl.constexpr) -> None:
    """A part's leader is its best score and, in the low bits, the first token that has it."""
    row, _, token, score, cold = _start(rows, S)
    kept = token < rows.vocabulary
    if len(noise):
        luck = -gl.log(gl.load(cell(noise, (row,)) + token, kept, 1))
    if len(earlier):
        least, _, floor = _settle(earlier, row, rows, S)
        kept &= ordered(score) >= gl.maximum(least.to(gl.uint32, bitcast=True), floor.to(gl.uint32, bitcast=True))
    if len(noise):
        score = score * cold + luck
    entry = ordered(score).to(gl.uint64) << 32 | (~token).to(gl.uint32, bitcast=True).to(gl.uint64)
    gl.store(leaders + gl.program_id(0), gl.max(gl.where(kept, entry, 0)).to(gl.int64, bitcast=True))


@gluon.jit
def crown(
    rows: Rows, leaders: gl.tensor, pads: gl.tensor, tokens: gl.tensor, reports: View, slots: gl.tensor, S: gl.constexpr
) -> None:
    """A block for each row. One that has stopped gets the padding token, and one with no finite best reports -1."""
    row = gl.program_id(0)
    admit_next_kernel(S.overlap)
    await_previous_kernel(S.overlap)
    count, pad = gl.load(rows.counts + row), gl.load(pads + row)
    score, token = _best(leaders, row, rows, S)
    sound = (pad >= 0) | (gl.abs(score) < float("inf"))
    token = gl.where(pad >= 0, pad, gl.where(sound, token, 0))
    mark = gl.load(cell(rows.marks, (row,)) + token)
    gl.store(cell(reports, (count % slots, row)), gl.where(sound, token, -1))
    gl.store(tokens + row, token)
    gl.store(rows.counts + row, count + 1)
    gl.store(cell(rows.marks, (row,)) + token, mark | 1)
    gl.store(pads + row, gl.load(rows.options + 5).to(gl.int32), mark & 2 != 0)

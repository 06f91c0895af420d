"""The last of the work on a query, once all its tokens are in one total."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.merge import absorb, as_part
from ...device.overlap import await_previous_kernel
from ...device.views import axis_beside, cell, load_column, store_column
from .arguments import Results
from .tokens import narrow


@gluon.jit
def write_results(
    total: gl.tuple,
    results: Results,
    place: gl.tuple,
    first_channel: gl.tensor,
    live: gl.tensor,
    in_batch: gl.tensor,
    S: gl.constexpr,
) -> None:
    """`place` is each row's token and head."""
    LOG2_E: gl.constexpr = 1.4426950408889634
    channel = first_channel + axis_beside(total[2], 2, total[2].shape[2])
    real = live & (channel < S.dim)
    if len(results.earlier):
        await_previous_kernel(S.overlap)
        values = gl.load(cell(results.earlier[0], place) + channel, real)
        total = absorb(total, values, load_column(cell(results.earlier[1], place), live, 0.0) * LOG2_E)
    if len(results.sinks):
        sinks = gl.load(cell(results.sinks, (place[1],)), in_batch, -float("inf")).to(gl.float32)
        total = absorb(total, gl.zeros_like(total[2]), sinks * LOG2_E)
    values, logs = as_part(total, 1.0)
    if len(results.out_scale):
        scale = results.out_scale[0] if len(results.out_scale) == 1 else gl.load(results.out_scale.start)
        values = narrow(values, scale, gl.float8e4nv)
    gl.store(cell(results.out, place) + channel, values, real)
    if len(results.lse):
        store_column(cell(results.lse, place), logs * (1 / LOG2_E), live & (first_channel == 0))

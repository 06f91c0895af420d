"""Launch settings keep what the FP8 kernels rely on, for any shape."""

from compile_only import CARDS
from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgauge.gemm.fp8 import config
from narrowgauge.gemm.fp8.settings import Formats, Problem, Shape, Tiled
from narrowgauge.runtime.card import RESERVED_BYTES

SIZES = st.integers(1, 600) | st.integers(1, 40000)


@settings(max_examples=3000, derandomize=True, deadline=None)
@given(
    card=st.sampled_from([*CARDS.values(), CARDS[90], CARDS[90]._replace(processors=78)]),
    op=st.sampled_from(["linear", "16bit", "batched", "packed", "masked", "routed", "routed-16bit"]),
    scales=st.sampled_from(["fp32", "e8m0"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    out_bytes=st.sampled_from([2, 4]),
    shape=st.builds(Shape, st.integers(1, 300), st.integers(1, 70) | SIZES, SIZES, SIZES),
)
def test_any_shape_gets_workable_settings(card, op, scales, flags, out_bytes, shape):
    linear, routed = op in ("linear", "16bit"), "routed" in op
    counted, packed = routed or op in ("packed", "masked"), routed or op == "packed"
    inputs = ("bf16", "e4m3", None) if "16bit" in op else ("e4m3", "e4m3", scales)
    formats, shape = Formats(*inputs, scales, packed, True), shape._replace(groups=1) if linear else shape
    dense = flags[2] and scales == "fp32"
    gated, scale_layouts = (linear or routed) and flags[0], (dense, dense and flags[1])
    problem = Problem(formats, gated, flags[1], out_bytes, True, counted, scale_layouts, routed and gated, False, False)
    chosen = config.choose(problem, shape._replace(rows=config.bucket(problem, shape)), card)
    assert (chosen.shared_bytes + RESERVED_BYTES) * chosen.residents <= card.shared_bytes
    if not isinstance(chosen, Tiled):
        assert chosen.stages >= 1 and not (counted and chosen.early)
        return
    clusters, work = config.tiled_grid(chosen, shape, card)
    assert card.hopper and chosen.stages >= 2 and clusters >= 1
    assert chosen.single_tile or chosen.stages <= chosen.tickets // 2
    assert work.steps >= chosen.cluster and chosen.tokens % chosen.cluster == 0
    assert not work.shared_tiles or work.shared_tiles * work.steps >= clusters
    assert work.shared_tiles <= work.token_tiles * work.weight_tiles
    assert not (counted and (chosen.single_tile or chosen.stream))
    assert chosen.swapped or "16bit" not in op
    assert chosen.single_tile or not (chosen.gated and chosen.swapped) or chosen.parts == 2

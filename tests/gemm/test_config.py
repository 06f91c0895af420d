"""Launch settings keep what the kernels rely on, for any shape."""

from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgauge.gemm import config
from narrowgauge.gemm.settings import FewRows, Product
from narrowgauge.runtime.card import Card

H100 = Card(90, 132, 233472)
SIZES = st.integers(1, 600) | st.integers(1, 30000) | st.integers(1, 1 << 20)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 300) | st.integers(1, 20000),
    n=SIZES,
    k=SIZES,
    bits=st.sampled_from([4, 8]),
    group=st.sampled_from([(None, 0, False), (None, 0, True), (128, 2, False), (32, 4, True)]),
    card=st.sampled_from([H100, Card(90, 114, 233472), Card(90, 16, 233472), Card(86, 82, 102400)]),
)
def test_any_shape_gets_workable_settings(rows, n, k, bits, group, card):
    weight = Product(n, k, bits, *group)
    chosen = config.choose(config.bucket(rows), weight, card)
    if chosen is None:
        assert not card.hopper and rows > config.PORTABLE_ROWS
    elif isinstance(chosen, FewRows):
        blocks, _ = config.few_rows_grid(chosen, rows, weight, card)
        assert chosen.stages >= 1
        assert blocks * chosen.strips * 16 * chosen.tokens >= n * rows
    else:
        clusters, work = config.many_rows_grid(chosen, rows, weight, card)
        token_tiles, weight_tiles, steps, shared_tiles = (
            work.token_tiles,
            work.weight_tiles,
            work.steps,
            work.shared_tiles,
        )
        assert token_tiles * work.tile_tokens >= rows and weight_tiles * chosen.strips * 16 >= n
        assert work.tile_tokens <= work.loaded_tokens
        assert work.loaded_tokens in range(chosen.tokens, chosen.tokens // 2, -chosen.height_step)
        assert chosen.stages % chosen.teams == 0
        if chosen.single_tile:
            assert clusters == token_tiles * weight_tiles
            assert min(steps, chosen.tokens) >= chosen.cluster * chosen.teams
            exchanged = chosen.teams * chosen.tokens * (64 * chosen.strips + 16)
            assert exchanged <= chosen.stages * chosen.step * (2 * chosen.tokens + 2 * chosen.strips * bits)
        if shared_tiles:
            assert chosen.stream and clusters <= shared_tiles * steps < 2**31 // clusters

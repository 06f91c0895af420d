"""Launch settings keep what the kernels for integer experts rely on, for any shape."""

from compile_only import CARDS
from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgauge.gemm import config, expert_config
from narrowgauge.gemm.settings import FewRows, Product
from narrowgauge.runtime.card import RESERVED_BYTES

SIZES = st.integers(1, 600) | st.integers(1, 40000)


@settings(max_examples=2000, derandomize=True, deadline=None)
@given(
    card=st.sampled_from([*CARDS.values(), CARDS[90], CARDS[90]]),
    scheme=st.tuples(st.sampled_from([4, 8]), st.sampled_from([None, 32, 64, 128]), st.sampled_from([2, 4])),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    sizes=st.tuples(st.integers(1, 70) | SIZES, SIZES, SIZES),
)
def test_any_shape_gets_workable_settings(card, scheme, flags, sizes):
    (bits, group_size, scale_bytes), (zeros, owned, gathers), (mean, height, width) = scheme, flags, sizes
    weight = Product(height, width, bits, group_size, scale_bytes * bool(group_size), zeros)
    chosen = expert_config.choose_for_experts(config.bucket(mean), owned, gathers, weight, card)
    if isinstance(chosen, FewRows):
        assert (chosen.shared_bytes + RESERVED_BYTES) * chosen.residents <= card.shared_bytes
        assert chosen.stages >= 1 and chosen.residents >= 1 and not chosen.early
        return
    assert card.hopper and not owned and chosen.stages >= 3 and chosen.tokens >= expert_config.FEWEST_LISTED_TOKENS
    if gathers:  # x's ring must start shared memory
        assert (chosen.stages + chosen.spare_stages) * chosen.x_bytes > chosen.stages * chosen.word_bytes

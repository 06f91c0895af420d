"""Launch settings keep what the attention kernel relies on, for any shape."""

from compile_only import CARDS
from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgauge.attention import config
from narrowgauge.attention.settings import Problem
from narrowgauge.runtime.card import RESERVED_BYTES


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(
    card=st.sampled_from(list(CARDS.values())),
    dim=st.sampled_from(range(16, 257, 16)),
    cache=st.sampled_from([(2, False), (1, False), (1, True)]),
    style=st.sampled_from([None, "neox"]),
    tables=st.integers(0, 2),
    queries=st.integers(1, 70) | st.integers(1, 5000),
    units=st.integers(1, 70) | st.integers(1, 5000),
    heads=st.integers(1, 300),
    tokens=st.integers(0, 1 << 30),
)
def test_any_shape_gets_workable_settings(card, dim, cache, style, tables, queries, units, heads, tokens):
    itemsize, scaled = cache
    problem = Problem(
        dim, 0, True, style, card.overlaps_launches, (scaled,) * 2, itemsize, 16, 1, 0, False, False, False, tables
    )
    chosen = config.choose(problem, queries, units, heads, False, card)
    assert (chosen.shared_bytes + RESERVED_BYTES) * chosen.residents <= card.shared_bytes
    assert 32 // chosen.token_lanes <= chosen.warp_tokens <= 32 and chosen.tokens % 16 == 0
    assert chosen.stage_bytes % (1024 if chosen.wgmma else 128) == 0
    assert chosen.warps <= chosen.fetched_rows <= chosen.held_rows <= chosen.part_rows
    assert chosen.teams * chosen.part_rows * chosen.part_bytes <= chosen.relay_offset
    assert chosen.room % chosen.parts == 0 and chosen.relay_offset % 8 == 0
    assert not chosen.speculates or units <= chosen.chunk

    pace = config.pace(chosen, heads, tokens, card)
    assert pace.blocks >= pace.runs * heads >= 1
    if chosen.wgmma:
        assert (chosen.teams, chosen.stages, pace.depth) == (1, 2, 1 + chosen.copies_apart)
        assert chosen.rows <= chosen.tokens
    else:
        assert max(chosen.stages - 1, 2) <= pace.depth <= chosen.stages
    assert pace.runs == 1 or 4 * pace.blocks * chosen.slot_floats <= 16 << 20


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(
    card=st.sampled_from(list(CARDS.values())),
    dim=st.sampled_from(range(16, 513, 16)),
    tail=st.sampled_from([16, 32, 48, 64]),
    aligned=st.booleans(),
    cache=st.sampled_from([(2, False), (1, False), (1, True)]),
    group=st.integers(1, 256),
    new=st.integers(1, 70),
    units=st.integers(1, 5000),
    bf16=st.booleans(),
)
def test_any_latent_shape_gets_workable_settings(card, dim, tail, aligned, cache, group, new, units, bf16):
    itemsize, scaled = cache
    problem = Problem(
        dim, tail, aligned, None, card.overlaps_launches, (scaled,) * 2, itemsize, 16, group, 0, False, False, False, 1
    )
    heads = config.latent_heads(problem, group * new, card)
    chosen = config.choose_latent(problem, group * new // heads, units, False, bf16, card)
    assert group % heads == 0
    assert (chosen.shared_bytes + RESERVED_BYTES) * chosen.residents <= card.shared_bytes
    for piece in (chosen, chosen.keys):
        assert 32 // piece.token_lanes <= piece.warp_tokens <= 32
        assert piece.ring_offset % (1024 if chosen.wgmma else 128) == 0
    assert chosen.warps <= chosen.merged_rows <= chosen.held_rows <= chosen.part_rows
    assert chosen.slot_floats % 8 == 0 and chosen.barriers_offset % 8 == 0
    assert not chosen.wgmma or (chosen.teams, chosen.team_warps, chosen.stages, chosen.tokens) == (1, 8, 2, 64)
    assert chosen.stages - 1 <= config.pace(chosen, heads, 1 << 30, card).depth <= chosen.stages

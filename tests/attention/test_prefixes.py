"""A shared prefix is read only as far as its rows need, and a fault in it spoils only those that see it."""

import math

import pytest
import torch
from attention_oracle import BF16, assert_rows

import narrowgauge as ng


def ramp_pages(device, written):
    """Two rows of four pages, in which row 0 holds a ramp and everything else is NaN."""
    v = torch.full((8 * 16, 2, 128), math.nan, dtype=BF16, device=device)
    v[:written] = torch.arange(written, device=device)[:, None, None]
    v = v.view(8, 16, 2, 128)
    return ng.KVCache(v * 0, v, torch.arange(8, dtype=torch.int32, device=device).view(2, 4))


def attend(cache, lengths, shared, **options):
    lengths, shared = (torch.tensor(t, dtype=torch.int32, device=cache.k.device) for t in (lengths, [shared]))
    return ng.attention(cache.k.new_zeros(2, 8, 128), cache, lengths, shared_lengths=shared, **options)


def new_tokens(cache, value):
    k = cache.k.new_zeros(2, 2, 128)
    return k, k + value


def test_a_prefix_past_every_row_is_not_read(device):
    cache = ramp_pages(device, 11)
    cache.page_table[0, 1:] = -7
    assert_rows(attend(cache, [11, 9], 40), [5, 4])


def test_the_last_token_of_a_prompt_can_be_appended(device):
    cache = ramp_pages(device, 20)
    assert_rows(attend(cache, [21, 21], 21, append=new_tokens(cache, 20)), [10, 10])


def test_a_prefix_token_cannot_be_appended_and_shared_at_once(device):
    cache = ramp_pages(device, 20)
    out = attend(cache, [21, 22], 21, append=new_tokens(cache, 20))
    assert_rows(out[:1], [10])
    assert out[1].isnan().all()


@pytest.mark.parametrize(("page", "spoiled"), [(0, [True, True]), (1, [True, False])])
def test_a_bad_page_spoils_the_rows_that_see_it(device, page, spoiled):
    cache = ramp_pages(device, 40)
    cache.page_table[0, page] = 8
    out = attend(cache, [40, 11], 40)
    assert out.isnan().flatten(1).all(1).tolist() == spoiled
    assert spoiled[1] or (out[1] == 5).all()

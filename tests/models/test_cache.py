"""Our cache under transformers' own modules, through the attention implementation."""

import pickle

import pytest
import torch
import transformers
from generation_oracle import assert_logits_agree, forced_logits, plain_twin, prompts, quantized
from tiny_models import FAMILIES, tiny_model

from narrowgauge.models.cache import Cache
from narrowgauge.models.options import CACHE

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@torch.no_grad()
def feed(model, cache, ids, mask=None):
    positions = None if mask is None else (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]
    return model(ids, attention_mask=mask, position_ids=positions, **{CACHE: cache}).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_own_modules_use_it(device, family):
    model, inputs = quantized(family, device), prompts(17, 5, 11, device=device)
    cache = Cache(model.config)
    ours = model.generate(**inputs, max_new_tokens=8, output_hidden_states=True, **LOGITS, **{CACHE: cache})
    assert len(ours.hidden_states) == 8 and cache.get_seq_length() == 24
    assert_logits_agree(model, ours.sequences, inputs["attention_mask"], ours.logits)


@pytest.mark.parametrize(("dtype", "rounding"), [("fp8", 2**-4), ("int8", 2**-6)])
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}])
def test_eight_bits_on_request(device, dtype, rounding, options):
    model, inputs = quantized("qwen3", device), prompts(17, 5, device=device)
    cache = Cache(model.config, dtype)
    ours = model.generate(**inputs, max_new_tokens=8, **options, **LOGITS, **{CACHE: cache})
    assert cache.history.store.caches(2)[0].k.itemsize == 1
    assert_logits_agree(model, ours.sequences, inputs["attention_mask"], ours.logits, rounding)


def test_a_model_that_we_never_touched():
    import narrowgauge.hf

    model, inputs = tiny_model("mistral", torch.float32), prompts(15, 4)
    theirs = model.generate(**inputs, max_new_tokens=6, num_beams=2)
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model.generate(**inputs, max_new_tokens=6, **{CACHE: narrowgauge.hf.Cache(model.config)})
    model.set_attn_implementation("narrowgauge")
    for cache in (narrowgauge.hf.Cache(model.config), None):
        assert torch.equal(model.generate(**inputs, max_new_tokens=6, num_beams=2, **{CACHE: cache}), theirs)


EDITS = {
    "crop": lambda cache: cache.crop(-3),
    "swap": lambda cache: cache.reorder_cache(torch.tensor([1, 0, 2])),
    "merge": lambda cache: cache.reorder_cache(torch.tensor([2, 1, 2])),
    "merge and crop": lambda cache: (cache.reorder_cache(torch.tensor([2, 1, 0])), cache.crop(-2)),
    "repeat": lambda cache: cache.batch_repeat_interleave(2),
    "select": lambda cache: cache.batch_select_indices(torch.tensor([2, 1])),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_do_what_they_do_to_a_dynamic_cache(edit):
    model, inputs = quantized("llama", "cpu"), prompts(9, 5, 9)
    marks = transformers.DynamicCache()  # the mask follows the same edits
    marks.update(*[inputs["attention_mask"][:, None, :, None].float()] * 2, 0)
    results = []
    EDITS[edit](marks)
    mask = torch.nn.functional.pad(marks.layers[0].keys[:, 0, :, 0].long(), (0, 2), value=1)
    for cache in (Cache(model.config), transformers.DynamicCache()):
        feed(model, cache, *inputs.values())
        EDITS[edit](cache)
        cache = pickle.loads(pickle.dumps(cache))
        results.append(feed(model, cache, prompts(*[2] * len(mask), seed=1)["input_ids"], mask))
        results.append(cache.layers[1].values * mask[:, None, :, None])
    torch.testing.assert_close(results[:2], results[2:])


def test_a_later_mask_hides_cached_tokens():
    model, ids = quantized("llama", "cpu"), prompts(12, 12)["input_ids"]
    cache, mask = Cache(model.config), torch.ones_like(ids)
    feed(model, cache, ids[:, :9])
    mask[1, 6:9] = 0  # as after a row that stopped early
    expected = forced_logits(plain_twin(model), torch.cat([ids, ids[:, :1]], 1), mask)
    torch.testing.assert_close(feed(model, cache, ids[:, 9:], mask)[:, -1:], expected)
    cache.reset()
    torch.testing.assert_close(feed(model, cache, ids[:1]), plain_twin(model)(ids[:1]).logits)


def test_bad_input_is_named_and_loses_nothing():
    model, ids = quantized("llama", "cpu"), prompts(6, 6)["input_ids"]
    cache = Cache(model.config)
    feed(model, cache, ids[:, :4])
    for message, call in {
        "holds 2 rows": lambda: feed(model, cache, ids[:1]),
        "4 axes": lambda: model(ids[:, 4:], attention_mask=torch.ones(2, 1, 2, 6, dtype=torch.bool), **{CACHE: cache}),
        "dtype is 'fp4'": lambda: Cache(model.config, "fp4"),
        "type is gpt2": lambda: Cache(transformers.GPT2Config()),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    torch.testing.assert_close(feed(model, cache, ids[:, 4:]), plain_twin(model)(ids).logits[:, 4:])


def test_it_serves_with_gradients_on_and_becomes_a_dynamic_cache(device):
    model, ids = quantized("gemma2", device), prompts(6, device=device)["input_ids"]
    cache = Cache(model.config)
    logits = model(ids, **{CACHE: cache}).logits
    assert torch.equal(logits, feed(model, Cache(model.config), ids))
    with pytest.raises(NotImplementedError, match="no gradients"):
        logits.sum().backward()
    assert torch.equal(transformers.DynamicCache(cache).layers[1].keys, cache.layers[1].keys)
    assert (cache.layers[0].device, cache.layers[0].dtype) == (model.device, model.dtype)

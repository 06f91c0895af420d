import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generation_oracle import assert_greedy, assert_logits_agree, plain_twin, prompts, quantized
from tiny_models import FAMILIES, VOCABULARY

import narrowgauge as ng
from narrowgauge.decoder import engine
from narrowgauge.models import generation
from narrowgauge.models.cache import Cache
from narrowgauge.models.options import CACHE

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


class Unchanged(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores


class Collector:
    def __init__(self):
        self.pieces, self.ended = [], False

    def put(self, tokens):
        self.pieces.append(tokens.reshape(len(tokens), -1))

    def end(self):
        self.ended = True


@pytest.fixture
def log(caplog):
    """The reasons given for leaving our loop."""
    generation._say_once.cache_clear()
    with caplog.at_level(logging.INFO, "narrowgauge"):
        yield lambda: [record.args[0] for record in caplog.records if record.name == "narrowgauge"]


def seeded(model, inputs, **options):
    torch.manual_seed(7)
    return model.generate(**inputs, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_agrees_with_plain_transformers(device, family, log):
    model, inputs = quantized(family, device), prompts(17, 5, 11, device=device)
    fast = model.generate(**inputs, max_new_tokens=20)
    assert not log()
    slow = model.generate(**inputs, max_new_tokens=20, **LOGITS)
    assert log() == ["output_logits"] and torch.equal(slow.sequences, fast)
    assert_logits_agree(model, fast, inputs["attention_mask"], slow.logits)
    if device == "cpu":
        assert torch.equal(fast, plain_twin(model).generate(**inputs, max_new_tokens=20))


@pytest.mark.parametrize(
    ("family", "weights", "skip", "dtype"),
    [
        ("llama", "int8", (), torch.bfloat16),
        ("qwen2", "fp8", ("lm_head",), torch.bfloat16),
        ("qwen2", "int4", ("k_proj", "up_proj", "down_proj"), torch.float16),
        ("mixtral", "int8", (), torch.bfloat16),
    ],
)
def test_formats_and_skipped_layers_stay_on_the_fast_path(device, family, weights, skip, dtype, log):
    model, inputs = quantized(family, device, weights, skip, dtype), prompts(9, device=device)
    fast = model.generate(**inputs, max_new_tokens=12)
    assert not log()
    assert_logits_agree(
        model, fast, inputs["attention_mask"], model.generate(**inputs, max_new_tokens=12, **LOGITS).logits
    )


OPTIONS = [
    {"repetition_penalty": 1.7},
    {"eos_token_id": list(range(0, VOCABULARY, 9)), "pad_token_id": 1},
    {"eos_token_id": list(range(0, VOCABULARY, 3)), "min_new_tokens": 5},
    {"do_sample": True, "top_k": 0},
    {"do_sample": True, "temperature": 0.6, "top_k": 5},
    {"do_sample": True, "top_k": 0, "top_p": 0.6, "num_return_sequences": 2},
    {
        "do_sample": True,
        "temperature": 1.3,
        "top_k": 20,
        "top_p": 0.8,
        "repetition_penalty": 1.2,
        "eos_token_id": [4, 5],
    },
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_our_loop_gives_the_tokens_of_the_ordinary_one(device, options, log):
    model, inputs, streamer = quantized("llama", device), prompts(8, 3, device=device), Collector()
    if device == "cuda":
        model.half()  # bf16 logits often tie, and transformers' top-p parts ties by their place in a sort
    ours, after = seeded(model, inputs, max_new_tokens=24, streamer=streamer, **options), torch.rand(1, device=device)
    assert not log()
    assert streamer.ended and torch.equal(torch.cat(streamer.pieces, 1), ours.cpu())
    assert torch.equal(seeded(model, inputs, max_new_tokens=24, **options), ours)
    theirs = seeded(model, inputs, max_new_tokens=24, logits_processor=[Unchanged()], **options)
    assert torch.equal(ours, theirs) and torch.rand(1, device=device) == after and log() == ["Unchanged"]
    if device == "cpu":
        assert torch.equal(ours, seeded(plain_twin(model), inputs, max_new_tokens=24, **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_reorder_a_table(device, family, monkeypatch):
    model, inputs = quantized(family, device), prompts(14, 6, device=device)
    options = {"max_new_tokens": 10, "num_beams": 3, "num_return_sequences": 3, "output_scores": True, **LOGITS}
    monkeypatch.setattr("narrowgauge.decoder.store.Store.take", lambda *_: pytest.fail("the cache was copied"))
    ours = model.generate(**inputs, **options)
    own = [logits[beams] for logits, beams in zip(ours.logits, ours.beam_indices.T, strict=True)]
    assert_logits_agree(model, ours.sequences, inputs["attention_mask"].repeat_interleave(3, 0), own)
    if device == "cpu":
        theirs = plain_twin(model).generate(**inputs, **options)
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("drafts", ["assistant", "lookup"])
def test_drafts_change_nothing(device, family, drafts):
    model, ids = quantized(family, device), prompts(7, device=device)["input_ids"].repeat(1, 2)
    helper = {"assistant_model": quantized(family, device, "int8")} if drafts == "assistant" else {}
    options = helper or {"prompt_lookup_num_tokens": 3}
    ours = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=14, **options, **LOGITS)
    assert_logits_agree(model, ours.sequences, torch.ones_like(ids), ours.logits)
    if device == "cpu":
        assert torch.equal(ours.sequences, plain_twin(model).generate(ids, max_new_tokens=14))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("kind", ["returned", "copied", "ours", "dynamic"])
def test_a_second_turn_stays_on_our_loop(device, family, kind, log):
    model, first = quantized(family, device), prompts(9, 4, device=device)
    given = {"ours": Cache(model.config), "dynamic": transformers.DynamicCache(config=model.config)}.get(kind)
    stop = int(model.generate(**first, max_new_tokens=6)[:, -1].min())
    turn = model.generate(**first, max_new_tokens=8, eos_token_id=stop, return_dict_in_generate=True, **{CACHE: given})
    cache, width = turn[CACHE], turn.sequences.shape[1]
    assert cache.get_seq_length() == width - 1 and (given is None or cache is given)
    model.generate(**prompts(12, 12, device=device, seed=3), max_new_tokens=4)  # which must not write to that cache
    more = prompts(5, 5 if family == "mistral" else 2, device=device, seed=1)
    ids = torch.cat([turn.sequences, more["input_ids"]], 1)
    mask = torch.cat([first["attention_mask"], ids.new_ones(2, width - 9), more["attention_mask"]], 1)
    cache = copy.deepcopy(cache) if kind == "copied" else cache
    second = model.generate(ids, attention_mask=mask, max_new_tokens=8, **{CACHE: cache})
    assert not log() and cache.get_seq_length() == second.shape[1] - 1
    assert_greedy(model, second, mask)


def test_the_cache_grows_in_the_middle_of_an_answer(device, monkeypatch):
    monkeypatch.setattr("narrowgauge.decoder.store.CAPACITY_STEPS", (4, 4))
    monkeypatch.setattr("narrowgauge.decoder.history.HEADROOM", 4)
    monkeypatch.setattr("narrowgauge.decoder.history.LEAST_GROWTH", 4)
    model, inputs = quantized("llama", device), prompts(6, 3, 5, device=device)
    options = {"max_new_tokens": 40, "repetition_penalty": 1.5, "do_sample": True}
    assert torch.equal(seeded(model, inputs, **options), seeded(model, inputs, **options, **LOGITS).sequences)
    assert_greedy(model, model.generate(**inputs, max_new_tokens=40), inputs["attention_mask"])
    beams = model.generate(**inputs, max_new_tokens=20, num_beams=2, output_scores=True, **LOGITS)
    own = [logits[rows] for logits, rows in zip(beams.logits, beams.beam_indices.T, strict=True)]
    assert_logits_agree(model, beams.sequences, inputs["attention_mask"], own)


RARE = {
    "NoRepeatNGramLogitsProcessor": {"no_repeat_ngram_size": 2},
    "MaxTimeCriteria": {"max_time": 1000.0},
    "output_hidden_states": {"output_hidden_states": True},
    "use_cache=False or an empty prompt": {"use_cache": False},
    "a StaticCache": {"cache_implementation": "static"},
    "position_ids": {"position_ids": torch.arange(0, 16, 2).expand(2, -1)},
    "padding on the right": {"attention_mask": torch.tensor([[1] * 8, [1] * 6 + [0] * 2])},
}


@pytest.mark.parametrize("reason", RARE)
def test_a_rarer_option_gives_the_same_result_and_says_so_once(reason, log):
    model, arguments = quantized("qwen3", "cpu"), prompts(8, 5) | RARE[reason] | {"max_new_tokens": 8}
    for _ in range(2):
        assert torch.equal(model.generate(**arguments), plain_twin(model).generate(**arguments))
    assert log() == [reason]


def test_a_prompt_in_chunks(device, log):
    model, inputs = quantized("llama", device), prompts(9, 2, device=device)
    assert_greedy(model, model.generate(**inputs, max_new_tokens=5, prefill_chunk_size=4), inputs["attention_mask"])
    assert not log()


def test_a_hook_is_never_skipped(log):
    model, inputs, calls = quantized("llama", "cpu"), prompts(8), []
    fast = model.generate(**inputs, max_new_tokens=4)
    for module in (model, model.model.layers[1].mlp.up_proj):
        with module.register_forward_hook(lambda *_: calls.append(1)):
            assert torch.equal(model.generate(**inputs, max_new_tokens=4), fast)
    model(**inputs, output_hidden_states=True)  # which leaves transformers' own hooks
    model.generate(**inputs, max_new_tokens=4)
    assert len(calls) == 8 and len(log()) == 2


def test_changes_to_the_model_reach_the_next_call(device):
    model, inputs = quantized("qwen2", device), prompts(8, device=device)
    attention, other = model.model.layers[0].self_attn, quantized("qwen2", device, initializer_range=0.1)
    changes = (
        lambda: attention.v_proj.bias.data.add_(1),
        lambda: setattr(model.model.norm.weight, "data", torch.randn_like(model.model.norm.weight)),
        lambda: setattr(attention, "v_proj", attention.k_proj),
        lambda: (
            setattr(attention, "v_proj", copy.deepcopy(attention.k_proj)) or model.load_state_dict(other.state_dict())
        ),
        lambda: model.cpu().to(device),
    )
    model.generate(**inputs, max_new_tokens=6)
    for change in changes:
        change()
        assert_greedy(model, model.generate(**inputs, max_new_tokens=6), inputs["attention_mask"])


def test_inference_mode_comes_and_goes(device):
    model, inputs = quantized("llama", device), prompts(8, device=device)
    with torch.inference_mode():
        first = seeded(model, inputs, max_new_tokens=6, do_sample=True)
    assert torch.equal(seeded(model, inputs, max_new_tokens=6, do_sample=True), first)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9}])
def test_logits_that_are_not_finite_are_an_error(device, options):
    model = quantized("llama", device)
    model.lm_head.weight.data[70, 0] = torch.nan
    with pytest.raises(ValueError, match="logits are not finite"):
        model.generate(**prompts(8, device=device), max_new_tokens=6, **options)


def test_another_architecture_keeps_its_own_loop(log):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=2, eos_token_id=None)
    model, inputs = ng.quantize_model(transformers.GPT2LMHeadModel(config).eval()), prompts(8, 8)
    assert type(model) is transformers.GPT2LMHeadModel and model.config._attn_implementation == "sdpa"
    sequences = model.generate(**inputs, max_new_tokens=5)
    assert torch.equal(model(sequences).logits[:, 7:-1].argmax(2), sequences[:, 8:]) and not log()


def test_gemma_3_with_a_vision_tower_takes_text_on_the_fast_path(log):
    text = quantized("gemma3_text", "cpu").config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    model, inputs = (
        ng.quantize_model(transformers.AutoModelForCausalLM.from_config(config).eval()),
        prompts(15, 4),
    )
    fast = model.generate(**inputs, token_type_ids=torch.zeros(2, 15, dtype=torch.long), max_new_tokens=6)
    assert not log() and torch.equal(fast, plain_twin(model).generate(**inputs, max_new_tokens=6))


@pytest.mark.cuda
def test_a_bucket_of_batches_has_one_graph(monkeypatch):
    model, made, graph = quantized("llama", "cuda"), [], torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda self: made.append(graph(self)))
    for lengths in ((5, 6, 7), (9, 9, 9, 9), (4,), (3, 8, 2), (20,)):
        inputs = prompts(*lengths, device="cuda")
        assert_greedy(model, model.generate(**inputs, max_new_tokens=9), inputs["attention_mask"])
    assert len(made) == 2


def test_two_threads_share_a_model(device):
    model, batches = quantized("llama", device), [prompts(5 + seed, device=device, seed=seed) for seed in range(6)]
    alone = [model.generate(**inputs, max_new_tokens=12) for inputs in batches]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda inputs: model.generate(**inputs, max_new_tokens=12), batches))
    assert all(map(torch.equal, alone, together))


@pytest.mark.cuda
def test_another_thread_draws_random_numbers_during_a_capture(monkeypatch):
    model, drawn, end = quantized("llama", "cuda"), [], torch.cuda.CUDAGraph.capture_end
    torch.rand(1, device="cuda")
    with ThreadPoolExecutor(1) as pool:

        def draw_and_end(graph):
            drawn.append(pool.submit(torch.rand, 1, device="cuda").exception())
            end(graph)

        monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", draw_and_end)
        inputs = prompts(5, device="cuda")
        assert_greedy(model, model.generate(**inputs, max_new_tokens=5), inputs["attention_mask"])
    assert drawn == [None]


def test_a_cache_is_sound_after_an_interruption(device, monkeypatch):
    model, ids, run_layers = quantized("llama", device), prompts(8, device=device)["input_ids"], engine.run_layers
    cache, undisturbed = (Cache(model.config, "int8") for _ in range(2))
    longer = model.generate(ids, max_new_tokens=1, **{CACHE: undisturbed})

    def interrupt(embedded, *rest):
        if embedded.shape[1] == 1:
            raise KeyboardInterrupt
        return run_layers(embedded, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "run_layers", interrupt)
        model.generate(ids, max_new_tokens=8, **{CACHE: cache})
    ours, expected = (model.generate(longer, max_new_tokens=7, **LOGITS, **{CACHE: c}) for c in (cache, undisturbed))
    torch.testing.assert_close(ours.logits, expected.logits, rtol=0, atol=0)


def test_a_wide_batch_of_short_rows_takes_little_memory():
    result = quantized("llama", "cpu").generate(**prompts(*[20] * 65), max_new_tokens=1, return_dict_in_generate=True)
    store = result[CACHE].history.store
    assert store.rows * store.capacity <= 4 * 65 * 20


def test_drafts_after_an_earlier_turn():
    model, ids = quantized("llama", "cpu"), prompts(7)["input_ids"]
    first = model.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, ids], 1)
    second = model.generate(ids, max_new_tokens=6, prompt_lookup_num_tokens=2, **{CACHE: first[CACHE]})
    assert torch.equal(second, plain_twin(model).generate(ids, max_new_tokens=6))


def test_a_limit_that_the_prompt_is_past_already():
    model, arguments = (
        quantized("llama", "cpu"),
        prompts(8) | {"stopping_criteria": [transformers.MaxLengthCriteria(4)]},
    )
    torch.testing.assert_close(model.generate(**arguments), plain_twin(model).generate(**arguments))


def test_the_cache_that_comes_back_suits_a_chosen_attention():
    model = quantized("llama", "cpu")
    model.set_attn_implementation("sdpa")
    result = model.to("cpu").generate(**prompts(8), max_new_tokens=3, return_dict_in_generate=True)
    assert model.config._attn_implementation == "sdpa" and type(result[CACHE]) is transformers.DynamicCache
    last = model(result.sequences[:, -1:], **{CACHE: result[CACHE]}).logits
    torch.testing.assert_close(last, model(result.sequences).logits[:, -1:])

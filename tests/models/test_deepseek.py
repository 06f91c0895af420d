"""Models with latent attention (MLA), against transformers' eager attention on the same weights."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from generation_oracle import assert_greedy, assert_logits_agree, plain_twin, prompts
from tiny_models import VOCABULARY, random_model

import narrowgauge as ng
from narrowgauge.decoder import latent, step
from narrowgauge.hf import Cache, rewire
from narrowgauge.models import generation, options
from narrowgauge.models.families import FAMILIES
from narrowgauge.models.latent import ABSORBED
from narrowgauge.models.options import CACHE

LAYERS, NEW = 2, 6
LOGITS = {"max_new_tokens": NEW, "return_dict_in_generate": True, "output_logits": True}
SMALL = {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 40, "heads": 4}
REAL = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "heads": 16}
# Rounding can send a token to another expert, unless it goes to all of them.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
E4M3_ROUNDING = 2**-4


def deepseek(device="cpu", weights="int4", sizes=None, family="deepseek_v3", dtype=None, **settings):
    """Off the GPU it is small and in fp32, where tokens can be compared one for one."""
    sizes = dict(sizes or (REAL if device == "cuda" else SMALL))
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), sizes.pop("heads"))
    sizes |= {"q_lora_rank": 128, "moe_intermediate_size": 128, "max_position_embeddings": 512}
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    model = random_model(family, dtype, **sizes | EXPERTS | settings).to(device)
    return model if weights is None else ng.quantize_model(model, weights=weights)


@pytest.fixture(autouse=True)
def latent_on_every_device(monkeypatch):
    monkeypatch.setattr(options, "LATENT_ON_REQUEST", set())


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of `ng.attention` and `ng.matmul` by a model's attention."""
    seen = SimpleNamespace(attention=[], matmul=[])

    def watch(owner, name):
        assert getattr(owner, name) is getattr(ng, name)

        def run(*arguments, **options):
            getattr(seen, name).append(arguments)
            return getattr(ng, name)(*arguments, **options)

        monkeypatch.setattr(owner, name, run)

    watch(step, "attention")
    watch(latent, "matmul")
    return seen


def assert_decoded_by_mla(model, calls, steps):
    rank, tail = model.config.kv_lora_rank, model.config.qk_rope_head_dim
    assert len(calls.attention) == LAYERS * steps
    for q, cache, _ in calls.attention:
        assert q.shape[2:] == (model.config.num_attention_heads, rank + tail)
        assert (cache.k.shape[2:], cache.v.shape[2:]) == ((1, rank + tail), (1, rank))
        assert cache.v.data_ptr() == cache.k.data_ptr()


def generate_and_compare(model, rounding=None, lengths=(17, 5, 11), **options):
    inputs = prompts(*lengths, device=model.device)
    ours = model.generate(**inputs, **LOGITS, **options)
    assert_logits_agree(model, ours.sequences, inputs["attention_mask"], ours.logits, rounding)
    return ours


@pytest.mark.parametrize("weights", [None, "int4", "int8"])
def test_generate_decodes_through_mla(device, weights, calls):
    model = rewire(deepseek(device, weights, REAL))
    ours = generate_and_compare(model)
    assert_greedy(model, ours.sequences, prompts(17, 5, 11)["attention_mask"])
    assert_decoded_by_mla(model, calls, NEW - 1)
    assert not calls.matmul
    store = ours[CACHE].history.store
    assert store.nbytes == LAYERS * store.rows * store.capacity * 576 * model.dtype.itemsize


def test_fp8_up_projections_take_the_batched_product(device, calls):
    model = deepseek(device, "fp8", REAL)
    generate_and_compare(model, E4M3_ROUNDING, (5, 3, 4))  # so few rows that no other layer rounds its inputs
    assert_decoded_by_mla(model, calls, NEW - 1)
    shapes = [(a.shape, b.shape) for a, b in calls.matmul]
    assert shapes == [((16, 3, 128), (16, 512, 128)), ((16, 3, 512), (16, 128, 512))] * LAYERS * (NEW - 1)
    assert len({id(b) for _, b in calls.matmul}) == 2 * LAYERS and all(b.settled for _, b in calls.matmul)
    assert calls.matmul[1][1].data.data_ptr() == model.model.layers[0].self_attn.kv_b_proj.weight.data[128].data_ptr()


@pytest.mark.parametrize("tokens", [(3, 1), (2, 20)])
@pytest.mark.parametrize("block", [(128, 128), (None, 128), None])
def test_fp8_halves_keep_their_codes_and_scales(device, block, tokens):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    gains = torch.rand(32, 1, 4, 1).add(0.1).expand(-1, 128, -1, 128).reshape(4096, 512)  # so that blocks differ
    weight = ng.quantize_fp8((torch.randn(4096, 512) * gains).to(device), block=block).prepare()
    absorbed = latent.absorb(weight, 16, 128, dtype)
    keys, values = weight.dequantize().view(16, 256, 512).split(128, 1)
    assert torch.equal(absorbed.keys.dequantize(), keys.mT) and torch.equal(absorbed.values.dequantize(), values)

    q, mixed = (torch.randn(*tokens, 16, width, dtype=dtype, device=device) for width in (192, 512))
    queries = absorbed.queries(q)
    assert torch.equal(queries[..., 512:], q[..., 128:])
    for ours, x, matrices in ((queries[..., :512], q[..., :128], keys.mT), (absorbed.result(mixed), mixed, values)):
        exact = torch.einsum("bthi,hoi->btho", ng.quantize_fp8(x).dequantize().double(), matrices.double())
        assert ((ours - exact).norm(dim=-1) <= max(torch.finfo(dtype).eps, 1e-5) * exact.norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("weights", "sizes"),
    [("fp8", SMALL), (ng.FP8Config(), SMALL), (ng.FP8Config(block=(1, None)), REAL)],
    ids=["small", "blocks across heads", "per row"],
)
def test_other_fp8_weights_take_a_dense_copy(weights, sizes, calls):
    model = deepseek(weights=weights, sizes=sizes)
    generate_and_compare(model)
    assert_decoded_by_mla(model, calls, NEW - 1)
    assert not calls.matmul


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.latent])
def test_each_family(family, calls):
    model = deepseek(family=family)
    generate_and_compare(model)
    assert_decoded_by_mla(model, calls, NEW - 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"q_lora_rank": None},
        {"rope_interleave": False},
        {"attention_bias": True},
        {"rope_parameters": YARN | {"original_max_position_embeddings": 128}},
        {"dtype": torch.bfloat16},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_variants(settings, calls):
    model = deepseek(**settings)
    generate_and_compare(model)
    assert_decoded_by_mla(model, calls, NEW - 1)


@pytest.mark.parametrize(("dtype", "rounding"), [("fp8", E4M3_ROUNDING), ("int8", 2**-6)])
def test_eight_bit_caches(device, dtype, rounding, calls):
    model = deepseek(device)
    generate_and_compare(model, rounding, **{CACHE: Cache(model.config, dtype)})
    assert_decoded_by_mla(model, calls, NEW - 1)
    assert all(cache.k.itemsize == 1 for _, cache, _ in calls.attention)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 4},
        {"max_new_tokens": 40, "lengths": (3,) * 9},
    ],
    ids=["sampling", "beams", "chunks", "long"],
)
def test_tokens_are_those_of_transformers(options, calls):
    model, options = deepseek(), {"max_new_tokens": NEW} | options
    inputs, results = prompts(*options.pop("lengths", (9, 4))), []
    for each in (model, plain_twin(model)):
        torch.manual_seed(7)
        results.append(each.generate(**inputs, **options))
    assert torch.equal(*results) and len(calls.attention) >= LAYERS * (NEW - 1)


def test_beams_have_the_scores_of_their_tokens(device, calls):
    model, inputs = deepseek(device), prompts(9, 4, device=device)
    ours = model.generate(**inputs, **LOGITS, num_beams=2)
    assert_decoded_by_mla(model, calls, NEW - 1)
    logits = [logits[ours.beam_indices[:, at].long()] for at, logits in enumerate(ours.logits)]
    assert_logits_agree(model, ours.sequences, inputs["attention_mask"], logits)
    assert ours[CACHE].history.store.beams is not None


@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
def test_drafts(drafts, calls):
    model, ids = deepseek(), prompts(5)["input_ids"].repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 3} if drafts == "lookup" else {"assistant_model": deepseek(weights="int8")}
    first = model.generate(ids, max_new_tokens=8, return_dict_in_generate=True, **options)
    second = model.generate(first.sequences, max_new_tokens=8, **options, **{CACHE: first[CACHE]})
    assert torch.equal(second, plain_twin(model).generate(ids, max_new_tokens=16)) and calls.attention


@pytest.mark.parametrize(("dtype", "rounding"), [(None, None), ("int8", 2**-6)])
@pytest.mark.parametrize(("turn", "absorbed"), [(3, True), (330, False)])
def test_a_second_turn_is_absorbed_only_if_it_is_short(device, turn, absorbed, dtype, rounding, calls):
    model, inputs = deepseek(device), prompts(9, 4, 7, 9, device=device)
    first = model.generate(**inputs, **LOGITS, **{CACHE: Cache(model.config, dtype)})
    more, store = prompts(*[turn] * 3, 2, device=device, seed=1), first[CACHE].history.store
    ids = torch.cat([first.sequences, more["input_ids"]], 1)
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(ids[:, :NEW]), more["attention_mask"]], 1)
    calls.attention.clear()
    cache = pickle.loads(pickle.dumps(first[CACHE]))
    ours = model.generate(ids, attention_mask=mask, **LOGITS, **{CACHE: cache})
    assert_logits_agree(model, ours.sequences, mask, ours.logits, rounding)
    assert_decoded_by_mla(model, calls, NEW - 1 + absorbed)
    assert (cache.history.store.capacity == store.capacity) == absorbed  # the long one outgrows it


def test_the_cache_holds_what_a_dynamic_one_would():
    model, inputs = deepseek(), prompts(6, 6)
    ours, theirs = (each.generate(**inputs, **LOGITS)[CACHE] for each in (model, plain_twin(model)))
    assert isinstance(ours, Cache)
    for cache in (ours, theirs):
        cache.crop(-2)
        cache.batch_select_indices(torch.tensor([1, 1, 0]))
    for layer, expected in zip(transformers.DynamicCache(ours).layers, theirs.layers, strict=True):
        torch.testing.assert_close((layer.keys, layer.values), (expected.keys, expected.values))


@pytest.mark.parametrize("weights", [None, "int4", "fp8"])
def test_loading_and_saving(tmp_path, weights, calls):
    deepseek(weights=None, sizes=REAL).save_pretrained(tmp_path / "dense")
    model = ng.load(tmp_path / "dense", weights=weights, dtype=torch.float32, device="cpu")
    keys, size = list(model.state_dict()), len(pickle.dumps(model))
    ours = generate_and_compare(model, E4M3_ROUNDING if weights == "fp8" else None)
    assert list(model.state_dict()) == keys and len(pickle.dumps(model)) < 1.01 * size
    model.save_pretrained(tmp_path / "saved")
    saved = ng.load(tmp_path / "saved", dtype=torch.float32, device="cpu")
    for other in (saved, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert ABSORBED not in vars(other.model.layers[0].self_attn)
        torch.testing.assert_close(other.generate(**prompts(17, 5, 11), **LOGITS).logits, ours.logits)
    assert_decoded_by_mla(model, calls, 4 * (NEW - 1))
    assert bool(calls.matmul) == (weights == "fp8")


def load_another_state(model, weights):
    other = deepseek(weights=None, sizes=REAL)
    other.model.layers[0].self_attn.kv_b_proj.weight.data.neg_()
    model.load_state_dict((other if weights is None else ng.quantize_model(other, weights=weights)).state_dict())


def write_in_place(model, weights):
    weight = model.model.layers[0].self_attn.kv_b_proj.weight
    (weight.scales if weights == "fp8" else weight.data).mul_(-1.5)


def replace_the_layer(model, weights):
    layers = model.model.layers
    layers[0].self_attn.kv_b_proj = layers[1].self_attn.kv_b_proj


@pytest.mark.parametrize(
    ("weights", "change"),
    [
        *((weights, load_another_state) for weights in (None, "int4", "fp8")),
        (None, write_in_place),
        ("fp8", write_in_place),
        ("int4", replace_the_layer),
        ("int4", lambda model, _: model.to(torch.bfloat16)),
        (None, lambda model, _: ng.quantize_model(model, weights="int4")),
    ],
)
def test_the_next_call_sees_a_changed_weight(weights, change):
    model, inputs = rewire(deepseek(weights=weights, sizes=REAL)), prompts(5)
    before = model.generate(**inputs, **LOGITS).logits[-1]
    change(model, weights)
    after = model.generate(**inputs, **LOGITS).logits[-1]
    assert torch.equal(after, copy.deepcopy(model).generate(**inputs, **LOGITS).logits[-1])
    assert not torch.equal(after, before)


def test_moving_frees_the_derived_weights():
    model = deepseek()
    model.generate(**prompts(5), max_new_tokens=2)
    derived = weakref.ref(vars(model.model.layers[0].self_attn)[ABSORBED][2].values)
    model.to("meta")
    gc.collect()
    assert derived() is None


@pytest.mark.parametrize("addition", ["adapter", "hook"])
def test_additions_to_the_up_projection_are_honoured(addition, calls):
    model, inputs = deepseek(), prompts(9, 4)
    before = model.generate(**inputs, **LOGITS)
    if addition == "adapter":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
    else:
        for layer in model.model.layers:
            layer.self_attn.kv_b_proj.register_forward_hook(lambda layer, x, y: y.tanh())
    calls.attention.clear()
    ours, theirs = (
        model.generate(**inputs, **LOGITS, num_beams=2, **{CACHE: cache})
        for cache in (None, transformers.DynamicCache())
    )
    torch.testing.assert_close(ours.logits, theirs.logits)
    assert isinstance(ours[CACHE], Cache) and not calls.attention
    assert not torch.allclose(ours.logits[0][::2], before.logits[0], atol=1e-2)


def test_a_model_that_we_never_touched_opts_in(calls):
    model = deepseek(weights=None)
    model.set_attn_implementation("narrowgauge")
    generate_and_compare(model)
    with pytest.raises(ValueError, match=r"narrowgauge\.hf\.rewire"):
        generate_and_compare(model, **{CACHE: Cache(model.config)})
    generate_and_compare(rewire(model), **{CACHE: Cache(model.config)})
    assert_decoded_by_mla(model, calls, NEW - 1)


RIGHT_PADDED = {"attention_mask": prompts(9, 4)["attention_mask"].flip(1)}
OBSTACLES = {
    "DynamicCache": lambda model: {CACHE: transformers.DynamicCache()},
    "StaticCache": lambda model: {"cache_implementation": "static"},
    "use_cache": lambda model: {"use_cache": False},
    "on the right": lambda model: RIGHT_PADDED,
    "eager": lambda model: model.set_attn_implementation("eager") or {},
    "compiled": lambda model: model.compile(backend="eager") or {},
    "float64": lambda model: model.double() and {},
    "dropout": lambda model: model.train() and {},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_keeps_transformers_attention_is_named(reason, calls, caplog):
    generation._say_once.cache_clear()
    settings, results = {"attention_dropout": 0.5, "first_k_dense_replace": LAYERS}, []
    for model in (rewire(deepseek(weights=None, **settings)), deepseek(weights=None, **settings)):
        torch.manual_seed(7)
        results.append(model.generate(**prompts(9, 4) | OBSTACLES[reason](model), **LOGITS))
    assert torch.equal(torch.stack(results[0].logits), torch.stack(results[1].logits))
    assert not calls.attention and reason in caplog.text


def test_an_untested_device_takes_mla_only_on_request(calls):
    options.LATENT_ON_REQUEST.add("cpu")
    model = deepseek()
    assert type(generate_and_compare(model)[CACHE]) is transformers.DynamicCache and not calls.attention
    generate_and_compare(model, **{CACHE: Cache(model.config)})
    assert_decoded_by_mla(model, calls, NEW - 1)


@pytest.mark.parametrize("sizes", [{"kv_lora_rank": 40}, {"kv_lora_rank": 528}, {"qk_rope_head_dim": 8}])
def test_other_sizes_keep_transformers_attention(sizes, calls):
    model = deepseek(**sizes)
    assert type(generate_and_compare(model)[CACHE]) is transformers.DynamicCache
    assert not calls.attention and model.config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match="kv_lora_rank and qk_rope_head_dim are"):
        Cache(model.config)


def test_gradients_are_those_of_transformers():
    ids, models = torch.randint(VOCABULARY, (2, 7)), (rewire(deepseek(weights=None)), deepseek(weights=None))
    for model in models:
        model.train()(ids, labels=ids).loss.backward()
    ours, theirs = ({name: tensor.grad for name, tensor in model.named_parameters()} for model in models)
    torch.testing.assert_close(ours, theirs)
    assert ours["model.layers.0.self_attn.kv_b_proj.weight"].any()


def test_our_cache_serves_with_gradients_on_and_refuses_a_backward_pass():
    model, ids = rewire(deepseek(weights=None)), prompts(6)["input_ids"]
    cache = Cache(model.config)
    logits = torch.cat([model(part, **{CACHE: cache}).logits for part in ids.split(4, 1)], 1)
    torch.testing.assert_close(logits, plain_twin(model)(ids).logits)
    with pytest.raises(NotImplementedError, match="no gradients"):
        logits.sum().backward()

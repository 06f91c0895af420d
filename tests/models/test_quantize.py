import copy
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers
from tiny_models import (
    VOCABULARY,
    assert_logits_match_dequantized,
    dequantized,
    quantized_layers,
    tiny_llama,
    tiny_model,
)
from torch.nn import Linear, ModuleDict, Sequential

import narrowgauge as ng
from narrowgauge.quantize import weights as weight_quantizer

TOKENS = torch.arange(3, 15).view(2, 6)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("weights", ["int4", "int8", "fp8"])
def test_logits_match_the_dequantized_model(device, weights):
    model = tiny_llama().to(device)
    assert ng.quantize_model(model, weights=weights) is model
    assert len(quantized_layers(model)) == 14
    assert type(model.lm_head) is Linear
    assert_logits_match_dequantized(model, TOKENS)
    if (device, weights) != ("cuda", "fp8"):  # where so many rows are quantised too
        assert_logits_match_dequantized(model, torch.randint(VOCABULARY, (3, 40)))


def test_conv1d_is_transposed():
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1)
    model = transformers.GPT2LMHeadModel(config).eval()
    dense = model.transformer.h[0].attn.c_proj
    torch.nn.init.normal_(dense.bias)
    ng.quantize_model(model, weights="int8")
    assert len(quantized_layers(model)) == 4
    half_step = dense.weight.abs().max() / 127 / 2
    assert (model.transformer.h[0].attn.c_proj(torch.eye(64)) - dense(torch.eye(64))).square().mean().sqrt() < half_step
    assert_logits_match_dequantized(model, TOKENS)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ((), set()),
        ("up", {"block.up"}),
        (iter(["block"]), {"block.up", "block.gate_up"}),
        (["block.gate_up", "lm_head"], {"block.gate_up", "lm_head"}),
    ],
)
def test_skip_matches_whole_parts_of_names(skip, left):
    block = ModuleDict({"up": Linear(8, 8), "gate_up": Linear(8, 8)})
    model = ng.quantize_model(ModuleDict({"block": block, "lm_head": Linear(8, 8)}), skip=skip)
    assert {name for name, module in model.named_modules() if type(module) is Linear} == left


def test_the_output_layer_is_skipped_whatever_its_name():
    model = Sequential(Linear(8, 8), Linear(8, 8))
    model.get_output_embeddings = lambda: model[1]
    assert set(quantized_layers(ng.quantize_model(model))) == {"0"}


def test_sharing_is_kept():
    shared, tied, kept = Linear(8, 8), Linear(8, 8), Linear(8, 8)
    tied.weight = shared.weight
    model = ng.quantize_model(Sequential(shared, shared, tied, kept, kept), skip="4")
    assert model[0] is model[1]
    assert isinstance(model[0], ng.nn.QuantizedLinear)
    assert model[2].weight is model[0].weight
    assert model[2].bias is tied.bias
    assert model[3] is model[4] is kept


def test_a_tied_output_layer_leaves_the_embedding_and_stays_quantized():
    model = tiny_llama(tie_word_embeddings=True)
    embedding = model.lm_head.weight.detach().clone()
    ng.quantize_model(model, skip=())
    model.tie_weights()
    model.tie_weights(recompute_mapping=False)
    assert isinstance(model.lm_head.weight, ng.IntWeight)
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    assert_logits_match_dequantized(model, TOKENS)


@torch.no_grad()
def test_torch_transformer_with_its_fast_path_and_attention():
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    with pytest.warns(UserWarning, match=r"left layers\.0\.self_attn\.out_proj unquantised"):
        ng.quantize_model(model)
    assert set(quantized_layers(model)) == {"layers.0.linear1", "layers.0.linear2"}
    x = torch.randn(2, 5, 32)
    torch.testing.assert_close(model(x), dequantized(model, torch.float64)(x.double()).float())


def test_layers_with_hooks_are_left_with_a_warning():
    model = Sequential(Linear(8, 8), Linear(8, 8))
    model[0].register_forward_hook(lambda layer, x, y: -y)
    with pytest.warns(UserWarning, match="left 0 unquantised: .* hooks") as caught:
        ng.quantize_model(model)
    assert caught[0].filename == __file__
    assert set(quantized_layers(model)) == {"1"}


def test_bad_input_changes_nothing():
    model = Sequential(Linear(8, 8), Linear(8, 8))
    model[1].weight.data[3, 3] = torch.nan
    for options, message in [
        ({}, r"1\.weight holds NaN"),
        ({"weights": "fp4"}, "weights is 'fp4'"),
        ({"weights": None}, "weights is None"),
        ({"skip": None}, "skip is None"),
        ({"skip": [model[0]]}, r"skip is \[Linear"),
        ({"skip": ["head"]}, "skip holds 'head'"),
        ({"skip": ["0", "1"]}, "no linear layer"),
    ]:
        with pytest.raises(ValueError, match=message):
            ng.quantize_model(model, **options)
    assert not quantized_layers(model)
    with pytest.raises(ValueError, match="from_linear"):
        ng.quantize_model(Linear(8, 8))


def test_an_interrupted_call_frees_what_it_did_and_can_be_finished(monkeypatch):
    model = Sequential(Linear(8, 8), Linear(8, 8))
    expected = ng.quantize_model(copy.deepcopy(model)).state_dict()
    first = weakref.ref(model[0].weight)

    def fail_second(weight, **options):
        if quantized_layers(model):
            raise torch.OutOfMemoryError
        return ng.quantize_weight(weight, **options)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(weight_quantizer, "quantize_weight", fail_second)
        ng.quantize_model(model)
    assert first() is None
    assert model(torch.ones(8)).isfinite().all()
    torch.testing.assert_close(ng.quantize_model(model).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("weights", ["int4", "fp8"])
def test_state_dict_restores_a_model(device, weights):
    source = ng.quantize_model(tiny_llama().to(device), weights=weights)
    target = ng.quantize_model(tiny_llama(initializer_range=0.5), weights=weights).to(device)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(TOKENS.to(device)).logits, source(TOKENS.to(device)).logits)


def assert_trains(model, tokens):
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.Adam(adapters, lr=1e-2), []
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert all(adapter.grad.any() for adapter in adapters)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_lora_trains_through_experts(device, targets):
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM")
    assert_trains(peft.get_peft_model(ng.quantize_model(tiny_model("qwen3_moe").to(device)), config), TOKENS.to(device))


@pytest.mark.parametrize(("weights", "quantize_first"), [("int4", True), ("int4", False), ("fp8", True)])
def test_lora_trains_and_its_adapter_reloads(device, tmp_path, weights, quantize_first):
    quantized = partial(ng.quantize_model, weights=weights)
    config, tokens = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"), TOKENS.to(device)
    base = tiny_llama().to(device)
    if quantize_first:
        model = peft.get_peft_model(quantized(base), config)
    else:
        model = quantized(peft.get_peft_model(base, config))
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert (len(quantized_layers(model)), len(adapters)) == (14, 28)
    assert_trains(model, tokens)

    model.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(quantized(tiny_llama().to(device)), tmp_path)
    with torch.no_grad():
        assert torch.equal(reloaded(tokens).logits, model(tokens).logits)
    plain = quantized(tiny_llama().to(device))
    plain.load_adapter(tmp_path)
    assert {parameter.itemsize for name, parameter in plain.named_parameters() if "lora" in name} in ({2}, {4})
    for safe_merge in (False, True):
        with pytest.raises((AttributeError, RuntimeError), match=r"IntWeight|Float8"):
            reloaded.merge_and_unload(safe_merge=safe_merge)
    with torch.no_grad():
        assert torch.equal(reloaded(tokens).logits, model(tokens).logits)

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
from generation_oracle import plain_twin, prompts, quantized
from tiny_models import FAMILIES, tiny_model

import narrowgauge as ng
from narrowgauge.nn import joined
from narrowgauge.nn.joined import JoinedLinear, join_layers

FORMATS = ["int4", "int8", "fp8", ng.IntConfig(symmetric=False), ng.FP8Config(block=None, power_of_two=True)]


def qkv(model):
    attention = model.model.layers[0].self_attn
    return [attention.q_proj, attention.k_proj, attention.v_proj]


@pytest.mark.parametrize("weights", FORMATS, ids=str)
def test_joined_layers_keep_their_own_state_and_results(device, weights):
    torch.manual_seed(0)
    dense = [
        torch.nn.Linear(256, rows, dtype=torch.bfloat16, device=device)
        for rows in (128, 256 if weights == "fp8" else 72, 128)
    ]
    layers = [ng.nn.QuantizedLinear.from_linear(layer, weights) for layer in dense]
    x = torch.randn(3, 256, dtype=torch.bfloat16, device=device)
    states, results = [layer.state_dict() for layer in layers], [layer(x) for layer in layers]
    join_layers(layers)
    assert all(isinstance(layer, JoinedLinear) for layer in layers)
    for layer, state, result in zip(layers, states, results, strict=True):
        torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
        torch.testing.assert_close(layer(x), result)
    layers[0].bias = None
    torch.testing.assert_close(layers[0](x), ng.linear(x, layers[0].weight))
    torch.testing.assert_close(layers[1](x, activation="relu"), results[1].relu())
    torch.testing.assert_close(layers[2](x), results[2])


def test_act_order_layers_join_only_if_their_orders_agree():
    def layer(seed):
        order = torch.randperm(256, generator=torch.Generator().manual_seed(seed)) // 128
        codes = torch.randint(16, (32, 256), dtype=torch.uint8)
        return ng.nn.QuantizedLinear(ng.IntWeight.from_codes(codes, torch.rand(32, 2), group_index=order))

    for seeds, kind in (((0, 0), JoinedLinear), ((0, 1), ng.nn.QuantizedLinear)):
        layers = [layer(seed) for seed in seeds]
        before = layers[1].state_dict()
        join_layers(layers)
        assert type(layers[1]) is kind
        torch.testing.assert_close(layers[1].state_dict(), before, rtol=0, atol=0)


def test_a_forward_pass_takes_one_product_for_each_join(monkeypatch):
    model, ids, heights = quantized("qwen2", "cpu"), prompts(6)["input_ids"], []
    monkeypatch.setattr(joined, "linear", lambda x, w, bias: heights.append(w.shape[0]) or ng.linear(x, w, bias))
    torch.testing.assert_close(model(ids).logits, plain_twin(model)(ids).logits)
    assert heights == [512, 512] * 2 and qkv(model)[0].join.sharing is None


def test_the_model_still_compiles_whole():
    model, ids = quantized("qwen2", "cpu", num_hidden_layers=1), prompts(6)["input_ids"]
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")(ids, use_cache=False).logits
        torch.testing.assert_close(compiled, model(ids).logits)


def test_copies_and_pickles_are_on_the_fast_path(device):
    model, inputs = quantized("llama", device), prompts(6, device=device)
    expected = model.generate(**inputs, max_new_tokens=5)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model) and all(isinstance(layer, JoinedLinear) for layer in qkv(twin))
        assert torch.equal(twin.generate(**inputs, max_new_tokens=5), expected)


def test_deleting_the_model_frees_it_at_once(device):
    model = quantized("llama", device)
    model.generate(**prompts(6, device=device), max_new_tokens=5)
    gc.collect()
    held = weakref.ref(qkv(model)[0].join.weight.packed.codes)
    gc.disable()
    try:
        del model
        assert held() is None
    finally:
        gc.enable()


def test_a_chosen_attention_implementation_is_kept():
    model = tiny_model("llama")
    model.set_attn_implementation("eager")
    assert ng.quantize_model(model).config._attn_implementation == "eager"
    assert quantized("llama", "cpu").config._attn_implementation == "narrowgauge"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_trains_and_generates_as_on_the_plain_model(family, checkpointing):
    model, inputs, results = quantized(family, "cpu"), prompts(14, 14), []
    for base in (plain_twin(model), model):
        torch.manual_seed(0)
        if checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        targets = r".*(self_attn|mlp)\.(q|v|up)_proj"
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
        adapted.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients = [parameter.grad for parameter in adapted.parameters() if parameter.requires_grad]
        results.append((gradients, adapted.eval().generate(**inputs, max_new_tokens=4)))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["mlp.up_proj", "mlp.down_proj", "mlp.experts"])
def test_a_hook_may_write_to_a_layer_s_output(name):
    model, ids, gradients = quantized("mixtral" if "experts" in name else "llama", "cpu"), prompts(6)["input_ids"], []
    for each in (plain_twin(model), model):
        each.model.layers[1].get_submodule(name).register_forward_hook(lambda module, inputs, output: output.mul_(2))
        each(ids, labels=ids).loss.backward()
        gradients.append(each.model.embed_tokens.weight.grad)
    torch.testing.assert_close(*gradients)

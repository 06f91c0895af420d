import copy
import pickle

import pytest
import torch
import transformers
from tiny_models import VOCABULARY, tiny_model

import narrowgauge as ng
from narrowgauge.formats.stacks import stack, unstack
from narrowgauge.models.experts import QuantizedExperts

TOKENS = torch.arange(3, 15).view(2, 6)


def experts_of(model):
    return [layer.mlp.experts for layer in model.model.layers]


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "relu"])
@pytest.mark.parametrize(("family", "weights"), [("qwen3_moe", "int4"), ("mixtral", "int8"), ("qwen3_moe", "fp8")])
@torch.no_grad()
def test_experts_match_transformers_on_the_dequantized_weights(device, family, weights, activation):
    model = tiny_model(family, hidden_act=activation, num_hidden_layers=1)
    dense = copy.deepcopy(experts_of(model)[0]).double()
    dense.config._experts_implementation = "eager"
    (experts,) = experts_of(ng.quantize_model(model.to(device), weights=weights))
    assert isinstance(experts, QuantizedExperts)
    assert model.config._experts_implementation == "narrowgauge"
    assert isinstance(model.model.layers[0].mlp.gate.weight, torch.nn.Parameter)
    for name, parameter in dense.named_parameters():
        values = getattr(experts, name).dequantize().cpu().double()
        assert (values - parameter).norm() < {"int4": 0.12, "int8": 0.01, "fp8": 0.03}[weights] * parameter.norm()
        parameter.copy_(values)
    x, (shares, ids) = torch.randn(9, 128).bfloat16(), torch.rand(9, dense.num_experts).topk(2)
    exact = dense(x.double(), ids, shares.double())
    ours = experts(x.to(device), ids.to(device), shares.to(device)).cpu()
    assert ((ours - exact).norm(dim=1) <= torch.finfo(torch.bfloat16).eps * exact.norm(dim=1)).all()


@pytest.mark.parametrize("weights", ["int4", "fp8", ng.IntConfig(group_size=32, symmetric=False)])
def test_states_copies_and_pickles_give_the_same_logits(device, weights):
    model = ng.quantize_model(tiny_model("mixtral").to(device), weights=weights)
    state = model.state_dict()
    assert f"model.layers.1.mlp.experts.3.up_proj.{'weight' if weights == 'fp8' else 'weight_packed'}" in state
    other = ng.quantize_model(tiny_model("mixtral", initializer_range=0.5), weights=weights).to(device)
    other.load_state_dict(state)
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).cpu().to(device)):
        assert torch.equal(logits(twin), logits(model))


def test_a_state_that_lacks_an_expert_is_refused():
    model = ng.quantize_model(tiny_model("mixtral"))
    state = {key: value for key, value in model.state_dict().items() if "1.mlp.experts.2.up" not in key}
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.experts\.2\.up_proj\.weight_packed is missing"):
        model.load_state_dict(state, strict=False)


def test_a_state_with_dense_experts_is_quantised():
    state = ng.quantize_model(tiny_model("mixtral"), skip=("lm_head", "experts")).state_dict()
    model = ng.quantize_model(tiny_model("mixtral", initializer_range=0.5))
    with pytest.warns(UserWarning, match="dense experts"):
        model.load_state_dict(state)
    assert torch.equal(logits(model), logits(ng.quantize_model(tiny_model("mixtral"))))


@torch.no_grad()
def test_dense_and_quantised_experts_mix_under_any_implementation(device):
    model = ng.quantize_model(tiny_model("qwen3_moe").to(device), skip=("lm_head", "layers.0.mlp"))
    assert [isinstance(experts, QuantizedExperts) for experts in experts_of(model)] == [False, True]
    tokens = TOKENS.to(device)
    assert model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3).shape == (2, 9)
    model.set_experts_implementation("eager")
    expected = logits(model)
    ng.quantize_model(tiny_model("mixtral"))  # registers ours
    model.set_experts_implementation("narrowgauge")
    assert torch.equal(logits(model), expected)


def test_other_experts_are_left_with_a_warning():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 4}
    config = transformers.GptOssConfig(vocab_size=VOCABULARY, num_attention_heads=8, pad_token_id=0, **sizes)
    for model in (transformers.GptOssForCausalLM(config), tiny_model("mixtral", hidden_act="mish")):
        before = experts_of(model)
        with pytest.warns(UserWarning, match="experts and 1 more unquantised"):
            ng.quantize_model(model)
        assert experts_of(model) == before
        assert logits(model).isfinite().all()


@pytest.mark.parametrize("bits", [4, 8])
def test_stacking_keeps_each_matrix(device, bits):
    dense = torch.randn(3, 22, 100, device=device).bfloat16()
    matrices = [ng.quantize_weight(m, bits=bits, group_size=32, symmetric=i != 1) for i, m in enumerate(dense)]
    whole = stack(matrices)
    assert torch.equal(whole.dequantize(), torch.stack([matrix.dequantize() for matrix in matrices]))
    assert torch.equal(unstack(whole, 2).dequantize(), matrices[2].dequantize())
    with pytest.raises(ValueError, match="bits or groups"):
        stack([matrices[0], ng.quantize_weight(dense[0], bits=bits, group_size=64)])


@pytest.mark.parametrize("weights", ["int4", "fp8"])
def test_a_linear_router_stays_dense_and_reads_a_quantised_state(weights):
    model = tiny_model("mixtral")
    block, prefix = model.model.layers[1].mlp, "model.layers.1.mlp.gate."
    block.gate = torch.nn.Linear(128, 4, bias=False)
    ng.quantize_model(model, weights=weights)
    assert type(block.gate) is torch.nn.Linear and isinstance(block.experts, QuantizedExperts)
    stored = ng.nn.QuantizedLinear.from_linear(torch.nn.Linear(128, 4, bias=False), weights)
    state = {key: value for key, value in model.state_dict().items() if not key.startswith(prefix)}
    pickle.loads(pickle.dumps(model)).load_state_dict(state | stored.state_dict(prefix=prefix))
    model.load_state_dict(state | stored.state_dict(prefix=prefix))
    assert torch.equal(block.gate.weight, stored.weight.dequantize())

import codecs
import json
import re

import pytest
import torch
import transformers
from checkpoints import handmade
from checkpoints.handmade import assert_holds_values, assert_same_state, edit_config, logits, own_name, write
from tiny_models import VOCABULARY, tiny_model

import narrowgauge as ng
from narrowgauge.models.expert_list import ExpertList
from narrowgauge.models.experts import QuantizedExperts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMS = {
    "gptq": handmade.gptq(),
    "gptq-symmetric": handmade.gptq(sym=True, group_size=128),
    "gptq-v2-per-channel": handmade.gptq(8, -1, version=2),
    "gptqmodel": handmade.gptq(borrows=True),
    "gptq-96": handmade.gptq(group_size=96),
    "gptq-1024": handmade.gptq(group_size=1024),
    "awq": handmade.awq(),
    "w4a16": handmade.packed(),
    "w8a16": handmade.packed(8),
    "deepseek": handmade.deepseek(),
    "qwen": handmade.deepseek(torch.bfloat16),
    "ue8m0": handmade.deepseek(torch.uint8),
    "eetq": handmade.eetq(),
}
# Each token meets every expert, so that rounding cannot change the routing.
ALL_EXPERTS = {"qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3}, "mixtral": {"num_experts_per_tok": 4}}
UP = "model.layers.0.mlp.up_proj"


def small(family, **settings):
    return tiny_model(family, num_hidden_layers=1, **settings)


def assert_computes_with(model, dense, values):
    """The error against float64 is at most twice that of the dense model in the same dtype."""
    dense.set_experts_implementation("eager")
    parameters = dict(dense.double().named_parameters())
    for name, matrix in values.items():
        if expert := re.fullmatch(r"(.*)\.(\d+)\.(gate|up|down)_proj", own_name(name)):
            stack, index, part = expert.groups()
            whole = parameters[f"{stack}.{'down' if part == 'down' else 'gate_up'}_proj"].data[int(index)]
            (whole if part == "down" else whole.chunk(2)[part == "up"]).copy_(matrix)
        else:
            parameters[f"{own_name(name)}.weight"].data.copy_(matrix)
    exact = logits(dense)
    allowed = 2 * (logits(dense.to(model.dtype)) - exact).norm(dim=-1).max()
    assert ((logits(model).cpu() - exact).norm(dim=-1) <= allowed).all()


@pytest.mark.parametrize("form", FORMS)
def test_each_format_gives_its_exact_weights(device, tmp_path, form):
    dense = small("qwen2", intermediate_size=320)  # it has biases, and a layer off the grid of 128
    values = write(dense, tmp_path, FORMS[form])
    model = ng.load(tmp_path, device=device)
    assert_holds_values(model, values)
    assert_computes_with(model, dense, values)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("form", ["gptq", "awq", "w4a16", "deepseek", "eetq"])
def test_experts_are_stacked(device, tmp_path, family, form):
    dense = small(family, **ALL_EXPERTS[family])
    values = write(dense, tmp_path, FORMS[form])
    model = ng.load(tmp_path, device=device)
    assert isinstance(model.model.layers[0].mlp.experts, QuantizedExperts)
    assert_holds_values(model, values)
    assert_computes_with(model, dense, values)


@pytest.mark.parametrize("form", [handmade.gptq(desc_act=True), handmade.packed(act_order=True)], ids=["gptq", "w4a16"])
def test_act_order_loads_and_is_saved_as_gptq(device, tmp_path, form):
    dense = small("llama")
    values = write(dense, tmp_path / "in", form)
    model = ng.load(tmp_path / "in", device=device)
    assert_holds_values(model, values)
    assert_computes_with(model, dense, values)
    model.save_pretrained(tmp_path / "out")
    assert handmade.config_of(tmp_path / "out")["quantization_config"]["checkpoint_format"] == "gptq_v2"
    assert_same_state(ng.load(tmp_path / "out", device=device), model)


@pytest.mark.parametrize(
    ("form", "layers", "reason"),
    [
        (handmade.gptq(desc_act=True), handmade.LAYER, "act-order"),
        (FORMS["awq"], re.compile(r".*[12]\.w\d.*"), "dense"),
    ],
)
def test_experts_that_differ_run_one_by_one(device, tmp_path, form, layers, reason):
    dense = small("mixtral", **ALL_EXPERTS["mixtral"])
    values = write(dense, tmp_path / "in", form, layers)
    with pytest.warns(UserWarning, match=r"one by one|transformers cannot open") as caught:
        model = ng.load(tmp_path / "in", device=device)
        model.save_pretrained(tmp_path / "out")
        assert_same_state(ng.load(tmp_path / "out", device=device), model)
    assert reason in str(caught[0].message)
    assert isinstance(model.model.layers[0].mlp.experts, ExpertList)
    assert_holds_values(model, values)
    assert_computes_with(model, dense, values)


def test_a_quantised_router_becomes_dense(tmp_path):
    values = write(small("qwen3_moe"), tmp_path, FORMS["gptq"], re.compile(r".*(_proj|\.gate)\.weight"))
    model = ng.load(tmp_path, dtype=torch.float32, device="cpu")
    assert torch.equal(model.model.layers[0].mlp.gate.weight, values.pop("model.layers.0.mlp.gate").float())
    assert_holds_values(model, values)


def test_embeddings_and_subclasses_of_linear_become_dense(tmp_path):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    dense = transformers.FalconForCausalLM(transformers.FalconConfig(tie_word_embeddings=False, **sizes))
    values = write(dense, tmp_path, FORMS["w4a16"], re.compile(r".*(embeddings|_4h)\.weight"))
    with pytest.warns(UserWarning, match="dequantised .*FalconLinear"):
        model = ng.load(tmp_path, device="cpu")
    assert len(values) == 2
    assert all(torch.equal(model.get_submodule(name).weight, matrix.float()) for name, matrix in values.items())


def test_weights_keeps_what_is_already_as_asked(tmp_path):
    values = write(small("llama"), tmp_path, FORMS["gptq"])
    assert_holds_values(ng.load(tmp_path, weights="int4"), values)
    with pytest.warns(UserWarning, match="a second time"):
        layer = ng.load(tmp_path, weights="int8", skip=["self_attn"], device="cpu").model.layers[0]
    assert layer.self_attn.o_proj.weight.bits == 4
    expected = ng.quantize_weight(values[UP].bfloat16(), bits=8, group_size=None)
    assert torch.equal(layer.mlp.up_proj.weight.dequantize(), expected.dequantize())


def test_settings_and_a_file_name_as_autogptq_leaves_them(tmp_path):
    values = write(small("llama"), tmp_path, handmade.gptq(version=2))
    config, tensors = handmade.config_of(tmp_path), handmade.read(tmp_path)
    settings = {key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"}
    for file in tmp_path.iterdir():
        file.unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    handmade.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"down_proj\.\w+ is quantised; config.json must have a quantization_config"):
        ng.load(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_holds_values(ng.load(tmp_path), values)


def test_byte_order_marks_and_crlf_change_nothing(tmp_path):
    dense = small("llama")
    dense.generation_config.eos_token_id = [5, 7]
    values = write(dense, tmp_path, FORMS["awq"])
    for file in tmp_path.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    model = ng.load(tmp_path)
    assert_holds_values(model, values)
    assert (model.generation_config.eos_token_id, model.name_or_path) == ([5, 7], str(tmp_path))


@pytest.mark.parametrize("form", [handmade.gptq(desc_act=True), *map(FORMS.get, ["awq", "w4a16", "deepseek", "eetq"])])
def test_each_missing_or_misshapen_tensor_is_named(tmp_path, form):
    write(small("llama"), tmp_path, form, re.compile(f"{UP}.weight"))
    tensors = handmade.read(tmp_path)
    for key in [key for key in tensors if key.startswith(UP) and not key.endswith("bias")] + ["model.norm.weight"]:
        for replacement in ({}, {key: tensors[key][:-1]}):
            handmade.rewrite(tmp_path, {name: tensors[name] for name in tensors if name != key} | replacement)
            with pytest.raises(ValueError, match=rf"{key}\b"):
                ng.load(tmp_path)


@pytest.mark.parametrize("form", [None, FORMS["gptq"]])
def test_a_missing_expert_is_named(tmp_path, form):
    small("mixtral").save_pretrained(tmp_path) if form is None else write(small("mixtral"), tmp_path, form)
    handmade.rewrite(tmp_path, {key: t for key, t in handmade.read(tmp_path).items() if "experts.2.w3" not in key})
    with pytest.raises(ValueError, match=r"lacks model\.layers\.0\.block_sparse_moe\.experts\.2\.w3"):
        ng.load(tmp_path, weights="int4")


def test_a_cut_or_missing_file_names_a_tensor(tmp_path):
    write(small("llama"), tmp_path, FORMS["gptq"])
    file = tmp_path / "model-00002-of-00002.safetensors"
    with pytest.raises(ValueError, match=r"00002\.safetensors is cut short at model\.\S+;"):
        file.write_bytes(file.read_bytes()[:-1])
        ng.load(tmp_path)
    with pytest.raises(ValueError, match=r"00002\.safetensors is damaged .* must hold model\."):
        file.write_bytes(b"version https://git-lfs")
        ng.load(tmp_path)
    with pytest.raises(OSError, match=r"00002\.safetensors is missing; it must hold model\."):
        file.unlink()
        ng.load(tmp_path)


@pytest.mark.parametrize("key", [f"{UP}.pre_quant_scale", f"{UP}.bias", "model.layers.0.mlp.act_fn.scales"])
def test_a_tensor_that_would_change_the_result_is_not_ignored(tmp_path, key):
    write(small("llama"), tmp_path, FORMS["awq"])
    handmade.rewrite(tmp_path, handmade.read(tmp_path) | {key: torch.ones(256)})
    with pytest.raises(ValueError, match=key):
        ng.load(tmp_path)


def test_layers_that_cannot_run_are_refused(tmp_path):
    write(small("llama"), tmp_path, handmade.gptq(group_size=16))
    with pytest.raises(ValueError, match="group_size is 16"):
        ng.load(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "hqq"})
    with pytest.raises(ValueError, match="already quantised with hqq"):
        ng.load(tmp_path)
    write(small("mixtral", hidden_act="mish"), tmp_path / "experts", FORMS["deepseek"])
    with pytest.raises(ValueError, match=r"experts\.0\.w1\.weight\w* is quantised; .* must be dense"):
        ng.load(tmp_path / "experts")


def test_quantised_layers_that_the_model_lacks_are_only_reported(tmp_path):
    write(tiny_model("qwen3_moe"), tmp_path, FORMS["deepseek"])
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"does not use .* model\.layers\.1\."):
        ng.load(tmp_path)


def test_integers_beside_a_dense_weight_are_not_taken_for_codes(tmp_path):
    small("llama").save_pretrained(tmp_path)
    handmade.rewrite(tmp_path, handmade.read(tmp_path) | {f"{UP}.steps": torch.arange(3)})
    with pytest.warns(UserWarning, match="does not use 1 .*steps"):
        ng.load(tmp_path, weights="int8")


def test_names_without_the_base_prefix(tmp_path):
    torch.manual_seed(0)
    dense = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2))
    dense.transformer.save_pretrained(tmp_path)
    model = ng.load(tmp_path, weights="int8", device="cpu")
    assert_same_state(model, ng.quantize_model(dense.bfloat16(), weights="int8"))

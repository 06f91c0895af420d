import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from checkpoints import handmade
from checkpoints.handmade import assert_same_state, logits, quantized_values
from tiny_models import FAMILIES, VOCABULARY, tiny_model

import narrowgauge as ng
from narrowgauge.models.experts import QuantizedExperts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HEAD = ("lm_head",)
# A family, its settings, and the `weights` and `skip` of each call of quantize_model.
CASES = {family: (family, {}, [("int4", HEAD)]) for family in FAMILIES} | {
    "int8": ("qwen2", {}, [("int8", HEAD)]),
    "fp8": ("llama", {}, [("fp8", HEAD)]),
    "fp8-off-the-grid": ("llama", {"intermediate_size": 192}, [("fp8", ())]),
    "fp8-short-blocks": ("llama", {"intermediate_size": 192}, [(ng.FP8Config(), HEAD)]),
    "fp8-one-scale": ("llama", {}, [(ng.FP8Config(block=None), HEAD)]),
    "short-groups": ("llama", {"intermediate_size": 200}, [(ng.IntConfig(symmetric=False), HEAD)]),
    "mixed-groups": ("llama", {"intermediate_size": 192}, [("int4", HEAD)]),
    "mixed-formats": ("llama", {}, [("int4", ("lm_head", "mlp")), ("fp8", HEAD)]),
    "tied": ("llama", {"tie_word_embeddings": True}, [("int4", HEAD)]),
    "tied-all": ("gemma3_text", {"tie_word_embeddings": True}, [("int4", ())]),
    "tied-all-fp8": ("llama", {"tie_word_embeddings": True, "vocab_size": 128}, [("fp8", ())]),
    "experts-int8": ("mixtral", {}, [("int8", ())]),
    "experts-fp8": ("mixtral", {}, [("fp8", HEAD)]),
    "experts-fp8-all": ("qwen3_moe", {}, [("fp8", ())]),
    "experts-narrow": ("qwen3_moe", {"moe_intermediate_size": 96}, [("int4", HEAD)]),
    "experts-some-dense": ("mixtral", {}, [("int4", ("lm_head", "layers.0.mlp"))]),
    "experts-some-dense-fp8": ("qwen3_moe", {}, [("fp8", ("lm_head", "layers.0.mlp"))]),
}


def quantized(case, dtype=torch.bfloat16, device="cpu"):
    family, settings, calls = CASES[case]
    model = tiny_model(family, dtype, **settings).to(device)
    for weights, skip in calls:
        ng.quantize_model(model, weights=weights, skip=skip)
    return model


@pytest.mark.parametrize("case", CASES)
def test_a_saved_model_reloads_bit_for_bit(device, tmp_path, case):
    model = quantized(case, device=device)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    again = ng.load(tmp_path, device=device)
    assert_same_state(again, model)
    assert torch.equal(logits(again), logits(model))
    assert (again.lm_head.weight is again.model.embed_tokens.weight) == (case == "tied")


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """In fp32, because transformers rounds scales and weights to its dtype."""
    pytest.importorskip("compressed_tensors")
    root, models = tmp_path_factory.mktemp("saved"), {case: quantized(case, torch.float32) for case in CASES}
    for case, model in models.items():
        model.save_pretrained(root / case)
    script = Path(__file__).with_name("plain_transformers.py")
    subprocess.run([sys.executable, script, root], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    return {case: (model, torch.load(root / case / "opened.pt")) for case, model in models.items()}


@pytest.mark.parametrize("case", CASES)
def test_transformers_opens_it_without_us(opened, case):
    model, theirs = opened[case]
    assert theirs.get("error") is None
    assert not any(theirs["report"].values())
    expected = {f"{name}.weight": values for name, values in quantized_values(model).items() if "experts" not in name}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            expected |= {f"{name}.{key}": getattr(module, key).dequantize() for key in ("gate_up_proj", "down_proj")}
    expected |= model.named_parameters()
    state = {key: theirs["state"][key] for key in expected}
    torch.testing.assert_close(state, {key: t.to(state[key].dtype) for key, t in expected.items()}, rtol=0, atol=0)
    if {tensor.dtype for tensor in state.values()} == {torch.float32}:
        torch.testing.assert_close(theirs["logits"], logits(model))
    else:  # transformers 5.17 rounds these experts to bf16, whatever it is asked for
        assert case == "experts-fp8-all"


@pytest.mark.parametrize(
    ("case", "method", "key"),
    [
        ("mixtral", "compressed-tensors", "model.layers.1.block_sparse_moe.experts.3.w2.weight_packed"),
        ("experts-fp8", "fp8", "model.layers.1.block_sparse_moe.experts.3.w1.weight_scale_inv"),
        ("fp8-off-the-grid", "compressed-tensors", "model.layers.0.mlp.up_proj.weight_scale"),
    ],
)
def test_the_layout_is_the_standard_one(tmp_path, case, method, key):
    quantized(case).save_pretrained(tmp_path)
    assert handmade.config_of(tmp_path)["quantization_config"]["quant_method"] == method
    assert key in handmade.read(tmp_path)


def test_experts_that_transformers_cannot_stack_are_saved_with_a_warning(tmp_path):
    model = ng.quantize_model(tiny_model("mixtral"), weights=ng.IntConfig(symmetric=False))
    with pytest.warns(UserWarning, match="transformers cannot open"):
        model.save_pretrained(tmp_path)
    assert_same_state(ng.load(tmp_path, device="cpu"), model)


def gpt2():
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).bfloat16().eval()


def test_conv1d_layers_are_saved_as_gptq(tmp_path):
    model = ng.quantize_model(gpt2(), skip=("lm_head", "c_fc"))
    model.save_pretrained(tmp_path)
    assert handmade.config_of(tmp_path)["quantization_config"]["quant_method"] == "gptq"
    assert torch.equal(logits(ng.load(tmp_path, device="cpu")), logits(model))


def test_what_no_standard_holds_is_refused(tmp_path):
    with pytest.raises(ValueError, match="FP8 with Conv1D"):
        ng.quantize_model(gpt2(), weights="fp8").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="float8_e5m2"):
        ng.quantize_model(tiny_model("llama"), weights=ng.FP8Config(dtype=torch.float8_e5m2)).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_copies_save_too_and_a_model_can_change_between_saves(tmp_path):
    model = ng.quantize_model(tiny_model("mixtral", tie_word_embeddings=True), skip=("lm_head", "o_proj"))
    model.model.save_pretrained(tmp_path / "base")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        twin.save_pretrained(tmp_path)
        assert_same_state(ng.load(tmp_path, device="cpu"), model)
    loaded = ng.quantize_model(ng.load(tmp_path, device="cpu"), weights="int8")
    loaded.save_pretrained(tmp_path)  # over the file that it was read from
    assert_same_state(loaded, ng.quantize_model(model, weights="int8"))
    assert_same_state(ng.load(tmp_path, device="cpu"), model)


def test_with_an_adapter_only_that_is_saved(tmp_path):
    model = quantized("llama")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert all(".lora_" in key for key in handmade.read(tmp_path)) and not (tmp_path / "config.json").exists()


def test_a_loaded_model_needs_no_collector_to_be_freed(tmp_path):
    quantized("llama").save_pretrained(tmp_path)
    gc.disable()
    try:
        layer = weakref.ref(ng.load(tmp_path).model.layers[0].mlp.down_proj)
        assert layer() is None
    finally:
        gc.enable()

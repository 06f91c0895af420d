import subprocess
import sys

import pytest
import torch
from checkpoints.handmade import edit_config
from safetensors.torch import load_file, save_file
from tiny_models import assert_logits_match_dequantized, quantized_layers, tiny_llama

import narrowgauge as ng

TENSOR = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    tiny_llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_load_equals_quantize_model(device, folder, weights):
    model = ng.load(folder, weights=weights, device=device)
    expected = ng.quantize_model(tiny_llama(tie_word_embeddings=True).to(device), weights=weights)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(module.training for module in model.modules())
    assert_logits_match_dequantized(model, torch.arange(12).view(2, 6))


def test_without_weights_the_checkpoint_is_kept(tmp_path):
    original = tiny_llama(torch.float32)
    original.save_pretrained(tmp_path, max_shard_size="300KB")
    model = ng.load(tmp_path)
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(model.cpu().state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_the_default_dtype_has_a_fast_path(device, tmp_path, stored):
    tiny_llama(stored).save_pretrained(tmp_path)
    model = ng.load(tmp_path, weights="int8", skip=(), device=device)
    assert model.dtype == (torch.float16 if (device, stored) == ("cuda", torch.float16) else torch.bfloat16)
    assert len(quantized_layers(model)) == 15
    assert ng.load(tmp_path, weights="int8", dtype=torch.float16, device=device).dtype == torch.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int2"}, "weights is 'int2'"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"weights": "int8", "skip": None}, "skip is None"),
        ({"device": "meta"}, "device is 'meta'"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
    ],
)
def test_bad_arguments_are_refused_before_reading(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        ng.load(tmp_path, **options)


@pytest.mark.parametrize("replacement", [{}, {TENSOR: torch.ones(3, 3)}], ids=["missing", "misshapen"])
def test_a_bad_tensor_is_named(folder, replacement):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items() if name != TENSOR}
    save_file(tensors | replacement, folder / "model.safetensors")
    with pytest.raises(ValueError, match=TENSOR):
        ng.load(folder, weights="int8")


def test_unused_tensors_are_reported(folder):
    edit_config(folder, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"does not use 9 .* model\.layers\.1\.") as caught:
        ng.load(folder)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error::UserWarning")
def test_extras_that_transformers_ignores_are_not_reported(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}, folder / "model.safetensors")
    ng.load(folder, device="cpu")


def test_running_out_of_memory_is_not_blamed_on_the_checkpoint(folder, monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: torch.empty(1 << 50))
    with pytest.raises(RuntimeError, match="allocate memory"):
        ng.load(folder)


def test_pickled_weights_are_not_read(folder):
    torch.save(tiny_llama().state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match="safetensors"):
        ng.load(folder)


def test_code_in_a_checkpoint_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    with pytest.raises(ValueError, match="custom code"):
        ng.load(folder)
    assert not (folder / "ran").exists()


def test_code_in_a_checkpoint_runs_on_request(folder, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder / "trusted.py").write_text(
        "import transformers\n"
        "class C(transformers.LlamaConfig): model_type = 'trusted'\n"
        "class M(transformers.LlamaForCausalLM): config_class = C\n"
    )
    edit_config(folder, model_type="trusted", auto_map={"AutoConfig": "trusted.C", "AutoModelForCausalLM": "trusted.M"})
    model = ng.load(folder, weights="int8", trust_remote_code=True)
    assert (type(model).__name__, len(quantized_layers(model))) == ("M", 14)


def test_quantizing_imports_neither_transformers_nor_triton():
    script = (
        "import sys, torch, narrowgauge as ng\n"
        "ng.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)))\n"
        "print(sorted({'transformers', 'triton'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.cuda
def test_the_dense_model_is_never_whole_on_the_gpu(tmp_path):
    dense = tiny_llama()
    dense.config.num_hidden_layers = 40
    dense = type(dense)(dense.config).bfloat16()
    dense.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    ng.load(tmp_path, weights="int4")
    assert torch.cuda.max_memory_allocated() - start < sum(p.nbytes for p in dense.parameters()) / 2

"""Files that compressed-tensors and auto-round wrote."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import handmade
from checkpoints.handmade import assert_holds_values, quantized_values
from tiny_models import tiny_model, tiny_tokenizer

import narrowgauge as ng


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors(tmp_path, preset):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, values = tiny_model("qwen2", torch.float32), {}
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = (layer.weight_scale.shape * 2)[:2]
            blocks = layer.weight.data.view(rows, layer.out_features // rows, columns, -1)
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
            layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_zero_point))
            values[name] = quantization.fake_quantize(layer.weight.data, scale, zero, scheme.weights)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert len(values) == 14
    assert_holds_values(ng.load(tmp_path), values)


ROUNDED = ["llama-auto_gptq-4-sym", "llama-auto_gptq-8-sym", "llama-auto_awq-4-asym", "qwen3_moe-auto_gptq-4-sym"]


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    if not importlib.util.find_spec("auto_round"):
        pytest.skip("needs auto-round")
    root = tmp_path_factory.mktemp("rounded")
    for case in ROUNDED:
        tiny_model(case.split("-")[0], torch.float16, num_hidden_layers=1).save_pretrained(root / case / "dense")
        tiny_tokenizer().save_pretrained(root / case / "dense")
    script = Path(__file__).with_name("run_auto_round.py")
    subprocess.run([sys.executable, script, root], check=True, cwd=tmp_path_factory.mktemp("scratch"))
    return root


@pytest.mark.parametrize("case", ROUNDED)
def test_auto_round(rounded, case):
    """Its `fake` format holds the dense values that it means."""
    fake, real = (next((rounded / case / name).rglob("config.json")).parent for name in ("fake", case.split("-")[1]))
    theirs, ours = handmade.read(fake), quantized_values(ng.load(real))
    assert len(ours) == (4 + 3 * 8 if "moe" in case else 7)
    for name, values in ours.items():
        expected = theirs[f"{name}.weight"]
        assert torch.equal(values.to(expected.dtype), expected)

"""One layer at a time: the faults that other readers have had."""

import pytest
import torch

from narrowgauge.checkpoints.readers import reader_for


def read(settings, tensors, shape):
    return reader_for(settings).read(tensors, torch.Size(shape), ["layer"])


def filled(shape, word):
    return torch.full(shape, word).int()


@pytest.mark.parametrize(
    ("settings", "word", "total"),
    [
        ({}, 0x77777777, 64),
        ({"checkpoint_format": "gptq_v2"}, 0x77777777, 128),
        ({"format": "gptq_v2"}, 0, 576),
        ({}, 0xFFFFFFFF, 576),
        ({"meta": {"quantizer": ["gptqmodel:1.9"]}}, 0xEEEEEEEF, 576),
    ],
)
def test_gptq_zero_points(settings, word, total):
    tensors = {
        "qweight": filled((16, 8), 0x99999999),
        "qzeros": filled((1, 1), word),
        "scales": torch.full((1, 8), 0.5),
    }
    weight = read({"quant_method": "gptq", "bits": 4, "group_size": 128} | settings, tensors, (8, 128))
    assert weight.dequantize().sum(1).tolist() == [total] * 8


def test_act_order():
    tensors = {"qweight": filled((32, 8), 0x99999999), "qzeros": filled((2, 1), 0x77777777)}
    tensors |= {"scales": torch.tensor([[1.0], [4.0]]).expand(2, 8), "g_idx": torch.arange(256).int() % 2}
    weight = read({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, tensors, (8, 256))
    assert weight.dequantize()[:, 1].tolist() == [4] * 8
    assert weight[:, :128].dequantize().sum(1).tolist() == [320] * 8


def test_gptq_exceptions_for_single_layers():
    tensors = {"qweight": filled((32, 8), 0x82828282), "qzeros": filled((1, 2), 0x7F7F7F7F), "scales": torch.ones(1, 8)}
    dynamic = {"-:other": {}, "+:lay.*": {"bits": 8, "group_size": -1}}
    weight = read({"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": dynamic}, tensors, (8, 128))
    assert (weight.dequantize() == 2).all()


@pytest.mark.parametrize(("codes", "zeros", "sign"), [(0x76543210, 0, 1), (0, 0x76543210, -1)])
def test_awq_interleaves_codes_and_zeros(codes, zeros, sign):
    tensors = {"qweight": filled((128, 1), codes), "qzeros": filled((1, 1), zeros), "scales": torch.ones(1, 8)}
    weight = read({"quant_method": "awq"}, tensors, (8, 128))
    assert (sign * weight.dequantize()[:, 5]).tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize(("byte", "value"), [(127, 320), (128, 640)])
def test_ue8m0_scales_leave_the_codes_alone(dtype, byte, value):
    tensors = {"weight": torch.full((1, 128), 320.0).to(torch.float8_e4m3fn)}
    tensors["scale"] = torch.tensor([[byte]], dtype=torch.uint8).view(dtype)
    weight = read({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, tensors, (1, 128))
    assert (weight.data.float() == 320).all() and (weight.dequantize() == value).all()


def test_fp8_with_one_scale_for_the_matrix():
    tensors = {"weight": torch.full((200, 256), 3.0).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.5)}
    assert (read({"quant_method": "fp8"}, tensors, (200, 256)).dequantize() == 1.5).all()


def test_compressed_tensors_in_signed_bytes():
    tensors = {"weight": torch.full((8, 64), -3, dtype=torch.int8), "weight_scale": torch.tensor([0.5])}
    tensors["weight_zero_point"] = torch.tensor([2], dtype=torch.int8)
    settings = scheme({"strategy": "tensor", "symmetric": False}, format="naive-quantized")
    assert (read(settings, tensors, (8, 64)).dequantize() == -2.5).all()


def scheme(weights=(), group=(), **changes):
    weights = {"type": "int", "num_bits": 4, "strategy": "channel"} | dict(weights)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights} | dict(group)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | changes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"load_in_8bit": True}, "an unnamed method"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size is 0"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:a": {"bits": 2}}}, "bits is 2"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"(": {}}}, "malformed for gptq"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "w_bit": 3}, "bits is 3"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "eetq", "weights": "int4"}, "'int4'"),
        (scheme(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (scheme(format="marlin-24"), "marlin-24"),
        (scheme({"num_bits": 2}), "num_bits is 2"),
        (scheme({"num_bits": 8}, {"input_activations": {"type": "int", "num_bits": 8}}), "W8A8"),
        (scheme({"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [64, 64]}), "block_structure"),
        (scheme(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (scheme(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_other_variants_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        reader_for(settings)

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from weight_cases import assert_holds, cases, make_case

from narrowgauge.formats import compressed_tensors, gptq


def fields(words, bits, length):
    """Each row's fields, lowest bits first, by integer arithmetic."""
    rows = [[word >> shift & 2**bits - 1 for word in row for shift in range(0, 32, bits)] for row in words.tolist()]
    return torch.tensor(rows, dtype=torch.uint8)[:, :length]


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_layout(device, bits):
    case = make_case((11, 70), bits, symmetric=False)
    tensors = compressed_tensors.write(case.weight(device))
    assert tensors["weight_packed"].dtype == tensors["weight_zero_point"].dtype == torch.int32
    assert tensors["weight_shape"].tolist() == [11, 70]
    assert torch.equal(fields(tensors["weight_packed"], bits, 70), case.codes)
    assert torch.equal(fields(tensors["weight_zero_point"].T, bits, 11), case.zeros.T)
    assert torch.equal(tensors["weight_scale"].cpu(), case.scales)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_layout(device, bits):
    case = make_case((11, 96), bits, symmetric=False, act_order=True)
    tensors = gptq.write(case.weight(device))
    assert torch.equal(fields(tensors["qweight"].T, bits, 96), case.codes)
    assert torch.equal(fields(tensors["qzeros"], bits, 11), case.zeros.T)
    assert torch.equal(tensors["scales"].cpu(), case.scales.T)
    assert torch.equal(tensors["g_idx"].cpu(), case.group_index.int())


@pytest.mark.parametrize(("zero", "total"), [(7, 128), (0, 576)])
@pytest.mark.parametrize("group_size", [128, None])
def test_gptq_zeros_are_read_as_v2(zero, total, group_size):
    tensors = {
        "qweight": torch.full((16, 8), 0x99999999).int(),
        "qzeros": torch.full((1, 1), zero * 0x11111111, dtype=torch.int32),
        "scales": torch.full((1, 8), 0.5),
        "g_idx": torch.zeros(128, dtype=torch.int32),
    }
    weight = gptq.read(tensors, make_case((8, 128), group_size=group_size).weight())
    assert weight.dequantize().sum(1).tolist() == [total] * 8


def test_compressed_tensors_act_order_is_honoured():
    case = make_case((8, 96), act_order=True)
    in_order = case._replace(group_index=None).weight()
    tensors = compressed_tensors.write(in_order) | {"weight_g_idx": case.group_index}
    assert_holds(compressed_tensors.read(tensors, in_order), case.values())


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(cases(experts=False))
def test_round_trips_are_bit_exact(device, case):
    weight = case.weight(device)
    layout = compressed_tensors if weight.group_index is None else gptq
    tensors = layout.write(weight)
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    again = layout.read(tensors, weight)
    assert_holds(again, case.values())
    torch.testing.assert_close(layout.write(again), tensors, rtol=0, atol=0)

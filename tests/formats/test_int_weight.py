import copy
import pickle

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from weight_cases import assert_holds, cases, make_case

import narrowgauge as ng
from narrowgauge.formats import cpu_layout, fragments
from narrowgauge.formats.int_format import IntFormat, Planes

seeded = settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def slices(size):
    starts = st.integers(0, size - 1)
    return starts.flatmap(
        lambda start: st.builds(slice, st.just(start), st.integers(start + 1, size), st.integers(1, 2))
    )


@seeded
@given(cases())
def test_values_survive_packing_pickling_and_moving(device, case):
    weight = case.weight(device)
    assert weight.dtype == case.scales.dtype
    for same in (weight, pickle.loads(pickle.dumps(weight)), weight.to("cpu"), case.weight().to(device)):
        assert_holds(same, case.values())
    assert torch.equal(weight.to_codes().codes.cpu(), case.codes)


@pytest.mark.parametrize("layout", [fragments, cpu_layout], ids=["fragments", "cpu"])
@seeded
@given(cases())
def test_layouts_round_trip_and_keep_leading_sizes(layout, case):
    rows, width = case.codes.shape[-2:]
    form, plain = IntFormat(case.bits, case.group_size, rows, width, width), Planes(*case[:3])
    packed = layout.pack(plain, form)
    assert packed.codes.ndim == case.codes.ndim
    assert packed.codes.shape[:-2] == case.codes.shape[:-2]
    torch.testing.assert_close(tuple(layout.unpack(packed, form)), tuple(plain), rtol=0, atol=0)


@seeded
@given(cases(), st.data())
def test_slices(device, case, data):
    key = tuple(data.draw(slices(size)) for size in case.codes.shape)
    assert_holds(case.weight(device)[key], case.values()[key])


@seeded
@given(cases(), st.lists(st.integers(0, 4), min_size=1, max_size=200))
def test_any_assignment_of_columns_to_groups(device, case, groups):
    whole = make_case((5, 160), case.bits, 32, case.zeros is None)
    case = whole._replace(
        codes=whole.codes.repeat(1, 2)[:, : len(groups)], group_size=128, group_index=torch.tensor(groups)
    )
    weight = case.weight(device)
    assert_holds(weight, case.values())
    assert_holds(pickle.loads(pickle.dumps(weight)), case.values())


@seeded
@given(cases())
def test_cat(device, case):
    other = make_case(case.codes.shape, case.bits, case.group_size, dtype=case.scales.dtype, seed=7)
    other = other._replace(group_index=case.group_index)
    joined = ng.IntWeight.cat([case.weight(device), other.weight(device)])
    assert_holds(joined, torch.cat([case.values(), other.values()], -2))


def test_cat_refuses_weights_that_differ():
    first = make_case((4, 64)).weight()
    for other, trait in [
        (make_case((4, 64), bits=8), "bits"),
        (make_case((4, 64), group_size=64), "group_size"),
        (make_case((4, 96)), "in_features"),
        (make_case((4, 64), act_order=True), "group_index"),
        (make_case((2, 4, 64)), "experts"),
    ]:
        with pytest.raises(ValueError, match=trait):
            ng.IntWeight.cat([first, other.weight()])
    with pytest.raises(ValueError, match="at least one"):
        ng.IntWeight.cat([])


def test_experts_are_indexed(device):
    case = make_case((3, 10, 70))
    weight = case.weight(device)
    for key in (1, -1, slice(1, 3), (2, slice(3, 8)), (..., slice(32, 64))):
        assert_holds(weight[key], case.values()[key])


@pytest.mark.parametrize("key", [0, (slice(None), 3), slice(2, 2), (slice(None),) * 3, [0, 1]])
def test_bad_index(key):
    with pytest.raises(ValueError, match="must be"):
        make_case((4, 64)).weight()[key]


def test_a_shard_through_a_group_takes_smaller_groups(device):
    codes, scales = torch.full((72, 384), 9, dtype=torch.uint8), torch.tensor([1.0, 2, 4]).expand(72, 3)
    weight = ng.IntWeight.from_codes(codes.to(device), scales.to(device))
    for shard, total in ((weight[:, :192], 256), (weight[:, 192:], 640)):
        assert shard.group_index is None
        assert shard.dequantize().sum(1).tolist() == [total] * 72
    assert weight[:, 192:].group_size == 64


def test_a_shard_of_an_act_order_weight_keeps_every_group(device):
    codes, scales = torch.full((1, 256), 9, dtype=torch.uint8), torch.tensor([[1.0, 4]])
    weight = ng.IntWeight.from_codes(codes.to(device), scales.to(device), group_index=torch.arange(256) % 2)
    assert weight.dequantize()[0, 1] == 4
    assert weight[:, :128].dequantize().sum() == 320


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (64, 32), (16, 128)])
def test_no_memory_is_shared_with_the_caller(device, bits, shape):
    case = make_case(shape, bits, None, symmetric=False)
    planes = [plane.to(device, copy=True) for plane in case[:3]]
    weight = ng.IntWeight.from_codes(*planes, bits, None)
    for plane in (*planes, *weight.to_codes()):
        plane += 1
    assert_holds(weight, case.values())
    assert copy.deepcopy(weight) is weight


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 64), (8, None)])
def test_size_is_within_two_percent_of_codes_and_scales(device, bits, group_size):
    case = make_case((320, 960), bits, group_size)
    assert case.weight(device).nbytes <= 1.02 * (case.codes.numel() * bits / 8 + case.scales.nbytes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "bits is 3"),
        ({"group_size": 48}, "group_size is 48"),
        ({"codes": torch.zeros(4, 64, dtype=torch.int8)}, "codes has dtype"),
        ({"codes": torch.zeros(64, dtype=torch.uint8)}, "codes has shape"),
        ({"codes": torch.full((4, 64), 16, dtype=torch.uint8)}, "codes has values"),
        ({"scales": torch.ones(4, 3)}, "scales has shape"),
        ({"scales": torch.ones(4, 2, dtype=torch.float64)}, "scales has dtype"),
        ({"scales": torch.ones(4, 2, device="meta")}, "scales is on meta"),
        ({"zeros": torch.ones(2, 4)}, "zeros has shape"),
        ({"zeros": torch.full((4, 2), 7.5)}, "zeros has values"),
        ({"zeros": torch.full((4, 2), -1)}, "zeros has values"),
        ({"zeros": torch.full((4, 2), torch.nan)}, "zeros has values"),
        ({"group_index": torch.full((64,), 2)}, "group_index has values"),
        ({"group_index": torch.zeros(63)}, "group_index has shape"),
        ({"group_index": torch.zeros(64), "group_size": None}, "group_size is None"),
    ],
)
def test_from_codes_refuses(change, message):
    with pytest.raises(ValueError, match=message):
        ng.IntWeight.from_codes(**make_case((4, 64))._asdict() | change)


def test_dense_functions_say_what_to_do():
    with pytest.raises(TypeError, match="linear was given an IntWeight"):
        torch.nn.functional.linear(torch.ones(1, 64), make_case((4, 64)).weight())


@pytest.mark.parametrize("heights", [(64, 128), (64, 6), (6, 10), (32, 32), (7, 9)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_cat_of_any_heights(device, heights, symmetric):
    weights = [ng.quantize_weight(torch.randn(3, rows, 256, device=device), symmetric=symmetric) for rows in heights]
    assert torch.equal(ng.IntWeight.cat(weights).dequantize(), torch.cat([w.dequantize() for w in weights], 1))

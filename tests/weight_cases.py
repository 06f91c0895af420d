"""Random codes with their float64 values, and the error that a product of them may have."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

import narrowgauge as ng


class Case(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    bits: int
    group_size: int | None
    group_index: torch.Tensor | None

    def weight(self, device="cpu"):
        return ng.IntWeight.from_codes(*(part.to(device) if torch.is_tensor(part) else part for part in self))

    def values(self):
        width = self.codes.shape[-1]
        groups = torch.arange(width) // (self.group_size or width) if self.group_index is None else self.group_index
        zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros[..., groups].double()
        return (self.codes.double() - zeros) * self.scales[..., groups].double()


def make_case(shape, bits=4, group_size=32, symmetric=True, act_order=False, dtype=torch.bfloat16, seed=0):
    """Scales have either sign and are bf16 values, so that every decoded weight is exact in fp32."""
    generator = torch.Generator().manual_seed(seed)
    width = shape[-1]
    per_group = (*shape[:-1], -(-width // (group_size or width)))
    codes = torch.randint(2**bits, shape, dtype=torch.uint8, generator=generator)
    scales = (torch.randn(per_group, generator=generator) / 2**bits).bfloat16().to(dtype)
    zeros = None if symmetric else torch.randint(2**bits, per_group, dtype=torch.uint8, generator=generator)
    group_index = torch.randperm(width, generator=generator) // group_size if act_order and group_size else None
    return Case(codes, scales, zeros, bits, group_size, group_index)


def cases(experts=True):
    rows = st.integers(1, 70) | st.sampled_from([32, 64, 128])
    widths = st.integers(1, 300) | st.sampled_from([64, 128, 256])
    return st.builds(
        make_case,
        shape=st.tuples(rows, widths) | st.tuples(st.integers(1, 3), rows, widths)
        if experts
        else st.tuples(rows, widths),
        bits=st.sampled_from([4, 8]),
        group_size=st.sampled_from([32, 64, 128, None]),
        symmetric=st.booleans(),
        act_order=st.booleans(),
        dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
        seed=st.integers(0, 1000),
    )


def assert_holds(weight, values):
    assert weight.shape == values.shape
    assert torch.equal(weight.dequantize().cpu().double(), values)


def assert_product(y, x, values, added=0.0):
    """`y` is x @ values.T + added, from an fp32 sum rounded once. A GPU may also round each weight to x's dtype."""
    x, added = x.detach().cpu().double(), torch.as_tensor(added).detach().cpu().double()
    expected = x @ values.T + added
    allowed = expected.abs() * torch.finfo(y.dtype).eps / 2 + (x.abs() @ values.abs().T + added.abs()) * 2**-20 + 2**-24
    if y.is_cuda:  # six deviations of the sum of those roundings, each within half an eps
        allowed += 6 * (x.square() @ values.square().T / 3).sqrt() * torch.finfo(y.dtype).eps / 2
    assert y.shape == expected.shape
    assert ((y.detach().cpu().double() - expected).abs() <= allowed).all()

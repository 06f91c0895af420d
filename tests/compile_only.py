"""Runs the real launch code on CPU tensors, for a chosen card: each kernel compiles, and nothing is launched."""

import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import triton

import narrowgauge as ng
from narrowgauge.formats import fragments, int_weight
from narrowgauge.formats.fp8_format import scale_strides, scales_shape
from narrowgauge.runtime import card, launch

CARDS = {
    80: card.Card(80, 108, 167936),
    89: card.Card(89, 128, 102400),
    90: card.Card(90, 132, 233472),
    100: card.Card(100, 148, 233472),
    120: card.Card(120, 170, 102400),
}


@contextmanager
def compile_only(capability):
    """Yields the list that collects each launch's kernel."""
    kernels = []

    def record(kernel, clusters, stream, *arguments):
        assert len(arguments) == len(kernel.launcher_signature())
        kernels.append(kernel)

    def allocate(shape, strides, dtype):
        assert type(shape) is tuple and type(strides) is tuple, "the real allocator takes no torch.Size"
        return torch.empty(shape, dtype=dtype)

    with ExitStack() as stack:
        for owner, name, value in (
            (launch.Kernel, "__call__", record),
            (launch, "encode_tensor_map", lambda tiles, _: (None, *tiles.shape, *tiles.strides)),
            (card, "card", lambda index: CARDS[capability]),
            (card, "current_index", lambda: None),
            (card, "allocate", allocate),
            (card, "current_stream", lambda index: 0),
            (int_weight, "_layout", lambda device: fragments),
            (torch.cuda, "device", nullcontext),
            (torch.cuda, "is_current_stream_capturing", lambda: False),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield kernels


def blank_fp8(*shape, block, dtype=torch.float8_e4m3fn):
    """Never read, so it need not be filled."""
    blocks = scales_shape(shape, block)
    return ng.FP8Tensor(
        torch.empty(shape, dtype=dtype), torch.empty_strided(blocks, scale_strides(blocks, block)), block
    )


def _dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def sass(kernel):
    return _dump(kernel, "-sass")


def assert_overlapping_wgmmas(code):
    """When ptxas serialises them, each gets a fence of its own."""
    assert code.count("GMMA.") >= 2 * code.count("WARPGROUP.ARRIVE") > 0


def assert_independent_warpgroups(code):
    """For kernels whose warpgroups share nothing but their ring."""
    assert not re.search(r"WARPGROUP.DEPBAR.*\n.*\n.*BAR.SYNC", code), "warpgroups must not meet after a product"


def misencoded_copies(kernel):
    """A descriptor is an even pair of registers. The GPU refuses any other as an illegal instruction."""
    return re.findall(r"LDGSTS.*desc\[UR\d*[13579]\]", sass(kernel))


def spilled_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", _dump(kernel, "-res-usage"))[1])

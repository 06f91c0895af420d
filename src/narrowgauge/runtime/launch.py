"""Compile a kernel for declared argument types, and launch it without Triton's dispatch.

Triton infers types and specialisations from every call's values. Declaring them once makes a launch several times
cheaper, lets no value trigger a compile, and needs no GPU until the first launch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

from .card import Card, current_index
from .compat import bind_launcher, encode_tensor_map, explain
from .kernel_cache import compile_checked


@dataclass(frozen=True)
class Scalar:
    """An integer or address argument, and what it is promised to be a multiple of."""

    name: str = "i32"
    multiple: int = 1


def pointer(dtype: torch.dtype, alignment: int = 16) -> Scalar:
    return Scalar(mangle_type(torch.empty(0, dtype=dtype, device="meta")), alignment)


@dataclass(frozen=True)
class Tiles:
    """A matrix that TMA reads or writes in tiles. Pass `Kernel.tensor_map`'s result for it, unpacked."""

    dtype: torch.dtype
    shape: tuple[int, int]
    swizzle: int = 0

    def describe(self, address: int, stride: int, height: int, width: int) -> TensorDescriptor:
        base = SimpleNamespace(data_ptr=lambda: address, dtype=self.dtype)
        layout = gl.NVMMASharedLayout(self.swizzle, 8 * self.dtype.itemsize, 2)
        return TensorDescriptor(base, [height, width], [stride, 1], list(self.shape), layout)

    @property
    def name(self) -> str:
        return mangle_type(self.describe(0, 16, 1, 16))


BYTE_MAP = Tiles(torch.uint8, (8, 128), swizzle=128)  # stands for a map of any rank that `device.tma` uses


@dataclass(frozen=True)
class _Record:
    """A frozen dataclass as a kernel sees it: each attribute is a compile-time constant."""

    fields: Any

    def __getattr__(self, name: str) -> gl.constexpr:
        return gl.constexpr(_constant(getattr(self.fields, name)))


def _constant(value: Any) -> Any:
    return _Record(value) if is_dataclass(value) else value


def _leaves(types: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Scalar | Tiles]]:
    for index, item in enumerate(types):
        if isinstance(item, tuple):
            yield from _leaves(item, (*path, index))
        else:
            yield (*path, index), item


def _names(item: Any) -> Any:
    if not isinstance(item, tuple):
        return item.name
    return getattr(type(item), "_make", tuple)(map(_names, item))


class Kernel:
    """One compiled variant of a kernel whose parameters are `types`, then `constants`. It serves one device.

    `types` may nest in tuples, which the kernel sees as such; a launch takes their values flat.
    `shared_bytes` is what the kernel addresses directly, over the same memory as Gluon's buffers.
    """

    def __init__(
        self,
        function: Any,
        card: Card,
        types: tuple[Any, ...],
        constants: tuple[Any, ...],
        *,
        warps: int,
        registers: int | None = None,
        cluster: int = 1,
        shared_bytes: int = 0,
        overlap: bool = True,
    ) -> None:
        self._types = [leaf for _, leaf in _leaves(types)]
        self._cluster = cluster
        names = function.arg_names
        constants = tuple(map(_constant, constants))
        signature = dict(zip(names, [*map(_names, types), *["constexpr"] * len(constants)], strict=True))
        multiples = {
            path: [["tt.divisibility", leaf.multiple]]
            for path, leaf in _leaves(types)
            if isinstance(leaf, Scalar) and leaf.multiple > 1
        }
        source = GluonASTSource(function, signature, dict(zip(names[len(types) :], constants, strict=True)), multiples)
        options = {
            "num_warps": warps,
            "enable_fp_fusion": True,
            "maxnreg": registers,
            "launch_pdl": overlap and card.overlaps_launches,
        }
        try:
            self.compiled = compile_checked(source, GPUTarget("cuda", card.capability, 32), options)
        except Exception as error:
            raise RuntimeError(explain(error)) from error
        self.shared_bytes = max(shared_bytes, self.compiled.metadata.shared)
        # A tensor map depends on nothing but these numbers, and the allocator hands out the same addresses again.
        self.tensor_map = lru_cache(maxsize=1024)(self._tensor_map)
        self.byte_map = lru_cache(maxsize=4096)(self._byte_map)

    def _tensor_map(
        self, index: int, address: int, stride: int, height: int, width: int, tile_height: int | None = None
    ) -> tuple[Any, ...]:
        """The arguments for the kernel's `index`th `Tiles`. With a `tile_height`, a load fills only that many rows."""
        tiles = [leaf for leaf in self._types if isinstance(leaf, Tiles)][index]
        metadata = self.compiled.metadata.tensordesc_meta[index]
        if tile_height is not None:
            metadata = metadata | {"block_size": [tile_height, metadata["block_size"][1]]}
        torch.cuda.is_current_stream_capturing()  # encoding needs a context, and this gives a new thread one
        return encode_tensor_map(tiles.describe(address, stride, height, width), metadata)

    def _byte_map(self, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> Any:
        """The first argument for a BYTE_MAP. The kernel reads none of the other four."""
        descriptor = BYTE_MAP.describe(address, 16, 1, 16)
        descriptor.shape, descriptor.strides = list(sizes), [*strides, 1]
        torch.cuda.is_current_stream_capturing()
        return encode_tensor_map(descriptor, self.compiled.metadata.tensordesc_meta[0] | {"block_size": list(box)})[0]

    def launcher_signature(self) -> list[str]:
        flat = []
        for leaf in self._types:
            # One type for all addresses lets variants share a launcher, which Triton 3.6 builds with a C compiler.
            scalar = "u64" if leaf.name.startswith("*") else leaf.name
            flat += ["nvTmaDesc", "i32", "i32", "i64", "i64"] if isinstance(leaf, Tiles) else [scalar]
        return flat

    @cached_property
    def _launch(self) -> Callable[[int, int, Any], None]:
        """Triton's launcher, rebuilt for flat arguments and ready-made tensor maps."""
        compiled, driver = self.compiled, triton.runtime.driver.active
        source = SimpleNamespace(signature=dict(enumerate(self.launcher_signature())))
        launcher = driver.launcher_cls(source, compiled.metadata._replace(tensordesc_meta=None))
        _, function, *_ = driver.utils.load_binary(compiled.name, compiled.kernel, self.shared_bytes, current_index())
        # Triton's own clusters spread each tensor over the blocks. Ours are plain blocks, launched side by side.
        return bind_launcher(launcher, function, (compiled.metadata.num_warps, self._cluster, self.shared_bytes))

    def __call__(self, clusters: int, stream: int, *arguments: Any) -> None:
        self._launch(clusters, stream, arguments)

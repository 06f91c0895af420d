"""The only module that knows how Triton's releases differ."""

import inspect
from collections.abc import Callable
from typing import Any

import triton

TESTED = "3.6 to 3.9"
_RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])
TIGHT_REGISTERS = _RELEASE == (3, 8)  # the largest tile spills there if stream-K's loads are masked

try:
    from triton.backends.nvidia.driver import make_tensordesc_arg
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language._core import builtin
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma, warpgroup_mma_wait

    barrier = getattr(gl, "barrier", None) or gl.thread_barrier
    tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
    reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
    async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
except (ImportError, AttributeError) as error:
    raise ImportError(f"narrowgauge needs Triton {TESTED}, and {triton.__version__} lacks a part: {error}") from error

_UNUSED = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)


@builtin
def await_products(later: int, started: Any, _semantic: Any = None) -> Any:
    """`warpgroup_mma_wait` for this warpgroup alone. Triton 3.9 would otherwise make all warpgroups meet after it."""
    results = warpgroup_mma_wait(later, started, _semantic=_semantic)
    first = results[0] if len(started) > 1 else results
    first.handle.set_attr("warpGroupLocal", _semantic.builder.get_unit_attr())
    return results


def encode_tensor_map(descriptor: Any, metadata: dict[str, Any]) -> tuple[Any, ...]:
    """The launch arguments that stand for one TMA descriptor."""
    return tuple(make_tensordesc_arg(descriptor, metadata, *_UNUSED))


def bind_launcher(launcher: Any, function: int, shape: tuple[int, int, int]) -> Callable[[int, int, Any], None]:
    """Triton's C launcher, for (blocks, stream, arguments), without the Python wrapper around it.

    Releases order its parameters differently, so this watches what the wrapper passes for a kernel without arguments.
    """
    launch = launcher.launch
    seen: list[Any] = []
    launcher.launch = lambda *passed: seen.extend(passed)
    launcher(1, 1, 1, 0, function, shape, None, None, None)
    if seen[-1] == ():
        fixed = seen[4:-1]
        return lambda blocks, stream, arguments: launch(blocks, 1, 1, stream, *fixed, arguments)
    fixed = seen[4:]
    return lambda blocks, stream, arguments: launch(blocks, 1, 1, stream, *fixed, *arguments)


def explain(error: Exception) -> str:
    """Name the likely cause when a kernel does not compile."""
    verdict = "" if (3, 6) <= _RELEASE <= (3, 9) else f" Install Triton {TESTED}, which narrowgauge supports."
    return f"Triton {triton.__version__} could not compile a kernel ({type(error).__name__}).{verdict}"

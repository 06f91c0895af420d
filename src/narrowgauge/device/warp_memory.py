"""Shared memory that warps use at their own pace, addressed directly.

Gluon puts a block-wide barrier around every use of its buffers. That makes a block's warps load together and then
multiply together, at half the speed that they reach out of step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import execute


@gluon.constexpr_function
def _copy_text(size: int, streaming: bool) -> str:
    hint, policy = (".L2::cache_hint", ", 0x12F0000000000000") if streaming else ("", "")  # evict first
    return (
        "{ .reg .pred skip, go; setp.eq.b32 skip, $3, 0; setp.ne.b32 go, $4, 0;"
        f"@go cp.async.{'cg' if size == 16 else 'ca'}.shared.global{hint} [$1], [$2], {size}, skip{policy}; }}"
    )


@gluon.jit
def copy(
    addresses: gl.tensor,
    pointers: gl.tensor,
    real: gl.tensor,
    active: gl.tensor,
    BYTES: gl.constexpr = 16,
    STREAMING: gl.constexpr = False,
) -> None:
    """Start a copy in each `active` lane: of zeros, unless it is `real`. L2 drops STREAMING data first."""
    operands = [addresses, pointers, real.to(gl.int32), gl.to_tensor(active).to(gl.int32)]
    gl.inline_asm_elementwise(_copy_text(BYTES, STREAMING), "=r,r,l,r,r", operands, gl.int32, False, 1)


@gluon.jit
def copy_part(addresses: gl.tensor, pointers: gl.tensor, nbytes: gl.tensor, active: gl.tensor) -> None:
    """Up to 16 bytes, and zeros after them."""
    gl.inline_asm_elementwise(
        "{ .reg .pred go; setp.ne.b32 go, $4, 0; @go cp.async.cg.shared.global [$1], [$2], 16, $3; }", "=r,r,l,r,r",
        [addresses, pointers, gl.minimum(gl.maximum(nbytes, 0), 16), active.to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip


@gluon.constexpr_function
def _registers(first: int, words: int) -> str:
    return "{" + ", ".join(f"${first + word}" for word in range(words)) + "}"


@gluon.constexpr_function
def _vector_type(bits: int) -> str:
    return f"v{bits // 32}.b32" if bits > 32 else f"b{bits}"


@gluon.constexpr_function
def _constraints(outputs: int, inputs: int) -> str:
    return ",".join(["=r"] * outputs + ["r"] * inputs)


@gluon.constexpr_function
def _load_text(bits: int) -> str:
    return f"ld.shared.{_vector_type(bits)} {_registers(0, bits // 32)}, [${bits // 32}];"


@gluon.jit
def load(addresses: gl.tensor, DTYPE: gl.constexpr, VECTOR: gl.constexpr) -> gl.tensor:
    """A thread's neighbouring registers, VECTOR at a time, must lie together and fill whole words."""
    BITS: gl.constexpr = DTYPE.primitive_bitwidth * VECTOR
    return gl.inline_asm_elementwise(
        _load_text(BITS), _constraints(BITS // 32, VECTOR), [addresses], DTYPE.value, False, VECTOR
    )


@gluon.constexpr_function
def _store_text(bits: int, vector: int) -> str:
    return (
        f"{{ .reg .pred p; setp.ne.b32 p, ${2 * vector}, 0;"
        f"@p st.shared.{_vector_type(bits)} [${vector}], {_registers(3 * vector, max(bits // 32, 1))}; }}"
    )


@gluon.jit
def store(addresses: gl.tensor, values: gl.tensor, active: gl.tensor, VECTOR: gl.constexpr) -> None:
    """Every thread that holds a value stores it. VECTOR is as for `load`, but may be one narrow integer."""
    BITS: gl.constexpr = values.dtype.primitive_bitwidth * VECTOR
    gl.inline_asm_elementwise(
        _store_text(BITS, VECTOR), _constraints(VECTOR, 2 * VECTOR + max(BITS // 32, 1)),
        [addresses, gl.to_tensor(active).to(gl.int32), values.to(gl.int32) if BITS < 32 else values],
        gl.int32, False, VECTOR,
    )  # fmt: skip


@gluon.jit
def commit() -> None:
    execute("cp.async.commit_group;")


@gluon.jit
def converge() -> None:
    """Order the lanes' accesses before this with those after."""
    execute("bar.warp.sync -1;")


@gluon.constexpr_function
def _wait_text(pending: int) -> str:
    return f"cp.async.wait_group {pending};"


@gluon.jit
def wait(PENDING: gl.constexpr) -> None:
    """Until all but the last PENDING commits have arrived, for every lane."""
    execute(_wait_text(PENDING))
    converge()


@gluon.jit
def _load_four(TEXT: gl.constexpr, addresses: gl.tensor) -> gl.tuple:
    words = gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r", [addresses], (gl.int32,) * 4, False, 1)
    return words[0], words[1], words[2], words[3]


@gluon.jit
def load_words(addresses: gl.tensor) -> gl.tuple:
    return _load_four("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", addresses)


@gluon.jit
def store_words(addresses: gl.tensor, words: gl.tuple) -> None:
    TEXT: gl.constexpr = "st.shared.v4.b32 [$1], {$2, $3, $4, $5};"
    gl.inline_asm_elementwise(TEXT, "=r,r,r,r,r,r", (addresses,) + words, gl.int32, False, 1)


@gluon.constexpr_function
def _matrices_text(transposed: bool) -> str:
    return f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"


@gluon.jit
def load_matrices(addresses: gl.tensor, TRANSPOSED: gl.constexpr = False) -> gl.tuple:
    """Four 8x8 matrices as MMA fragments. Lane 8m + r gives the address of matrix m's row r."""
    return _load_four(_matrices_text(TRANSPOSED), addresses)


@gluon.jit
def load_pair(addresses: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Two neighbouring values, along a new last axis."""
    if DTYPE.primitive_bitwidth == 32:
        pair = gl.inline_asm_elementwise(
            "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r", [addresses], (gl.int32,) * 2, False, 1
        )
    else:
        TEXT: gl.constexpr = (
            "ld.shared.v2.b16 {$0, $1}, [$2];" if DTYPE.primitive_bitwidth == 16 else "ld.shared.v2.u8 {$0, $1}, [$2];"
        )
        pair = gl.inline_asm_elementwise(TEXT, "=h,=h,r", [addresses], (gl.int16,) * 2, False, 1)
    return gl.join(pair[0], pair[1]).to(DTYPE, bitcast=DTYPE.is_floating())

"""FP8 codes and their scales, on the way out of shared memory. Formats go by name, as Ampere's Gluon has no e4m3."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import warp_memory


@gluon.constexpr_function
def named_dtype(name: str) -> gl.dtype:
    return {"e4m3": gl.float8e4nv, "e5m2": gl.float8e5, "fp16": gl.float16, "bf16": gl.bfloat16}[name]


@gluon.constexpr_function
def _widen_text(codes: str, result: str, source: str, target: str, native: bool) -> str:
    """Two codes in a 16-bit register to a pair of floats, exactly, and keeping NaN."""
    if source == "e4m3" and native:
        text = f"cvt.rn.f16x2.e4m3x2 {result}, {codes};"
    else:
        text = f"mov.b32 t, {{{codes}, {codes}}}; prmt.b32 {result}, t, 0, 0x1404;"
    if source == "e4m3" and not native:  # the value over 256, where only NaN's code carries into the exponent's top bit
        text += (
            f"shr.u32 t, {result}, 1; and.b32 t, t, 0x3F803F80; add.u32 u, t, 0x00800080;"
            f"lop3.b32 t, t, u, 0x40004000, 0xf8; lop3.b32 t, t, {result}, 0x80008000, 0xf8;"
            f"mov.b32 u, 0x5C005C00; mul.f16x2 {result}, t, u;"
        )
    if target == "bf16":
        text += f"mov.b32 {{g, h}}, {result}; cvt.f32.f16 t, g; cvt.f32.f16 u, h; cvt.rn.bf16x2.f32 {result}, u, t;"
    return text


@gluon.constexpr_function
def _load_widened_text(source: str, target: str, vector: int, native: bool) -> str:
    pairs = vector // 2
    load = "ld.shared.b16 c0, [$1];" if vector == 2 else "ld.shared.v4.b16 {c0, c1, c2, c3}, [$4];"
    widened = "".join(_widen_text(f"c{pair}", f"${pair}", source, target, native) for pair in range(pairs))
    return f"{{ .reg .b16 c<4>, g, h; .reg .b32 t, u; {load} {widened} }}"


@gluon.constexpr_function
def _constraints(vector: int) -> str:
    return ",".join(["=r"] * (vector // 2) + ["r"] * vector)


@gluon.jit
def load_widened(
    addresses: gl.tensor, SOURCE: gl.constexpr, TARGET: gl.constexpr, VECTOR: gl.constexpr, NATIVE: gl.constexpr
) -> gl.tensor:
    """As `warp_memory.load`, with a VECTOR of 2 or 8. NATIVE is whether the card converts e4m3 itself."""
    TEXT: gl.constexpr = _load_widened_text(SOURCE, TARGET, VECTOR, NATIVE)
    DTYPE: gl.constexpr = named_dtype(TARGET)
    return gl.inline_asm_elementwise(TEXT, _constraints(VECTOR), [addresses], DTYPE.value, False, VECTOR)


@gluon.jit
def copy_scales(slots: gl.tensor, pointers: gl.tensor, real: gl.tensor, active: gl.tensor) -> None:
    """cp.async moves whole words. So a narrow scale's slot has two: the one that it lies in, and how far up it lies."""
    if pointers.dtype.element_ty == gl.float32:
        warp_memory.copy(slots, pointers, real, active, 4)
    else:
        address = pointers.to(gl.int64)
        warp_memory.copy(slots, address & -4, real, active, 4)
        warp_memory.store(slots + 4, (address.to(gl.int32) & 3) * 8, active, 1)


@gluon.jit
def read_scales(slots: gl.tensor, KIND: gl.constexpr, VECTOR: gl.constexpr) -> gl.tensor:
    """In fp32."""
    if KIND == "fp32":
        return warp_memory.load(slots, gl.float32, VECTOR)
    else:
        bits = gl.inline_asm_elementwise(
            "{ .reg .b32 a, b; ld.shared.v2.b32 {a, b}, [$1]; shr.u32 $0, a, b; }", "=r,r", [slots], gl.int32, False, 1
        )
        if KIND == "e8m0":
            return gl.where(bits & 255 == 255, -1, gl.maximum((bits & 255) << 23, 1 << 22)).to(gl.float32, bitcast=True)
        else:
            return bits.to(gl.int16).to(named_dtype(KIND), bitcast=True).to(gl.float32)

"""Element types, under the names that users type."""

from typing import Any

from tvm import DataType

from tirlower.errors import ScheduleError

BFLOAT16, FLOAT16, FLOAT32, FP8 = "bfloat16", "float16", "float32", "float8_e4m3fn"
HALF_TYPES = (BFLOAT16, FLOAT16)
FP8_TYPES, BYTE_INTEGERS = (FP8, "float8_e5m2"), ("int8", "uint8")
BYTE_TYPES = (*FP8_TYPES, *BYTE_INTEGERS)
OPERAND_TYPES = (*HALF_TYPES, *BYTE_TYPES)
OUTPUT_TYPES = (*HALF_TYPES, FLOAT32)
ELEMENT_TYPES = (*OUTPUT_TYPES, *FP8_TYPES, "bool", *(f"{u}int{n}" for n in (8, 16, 32, 64) for u in ("", "u")))

_ALIASES = {
    **dict.fromkeys(("bf16",), BFLOAT16),
    **dict.fromkeys(("fp16", "f16", "half"), FLOAT16),
    **dict.fromkeys(("fp32", "f32", "float"), FLOAT32),
    **dict.fromkeys(("fp8", "e4m3", "fp8_e4m3", "float8_e4m3"), FP8),
    **dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2"),
}


def canonical_dtype(dtype: Any, allowed: tuple[str, ...], argument: str) -> str:
    """TVM's name for a type given as text, or as a NumPy or torch type."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in allowed:
        raise ScheduleError(f"{argument}={dtype!r} is not supported. Use one of {', '.join(allowed)}.")
    return name


def itemsize(dtype: str) -> int:
    return -(-int(DataType(dtype).bits) // 8)

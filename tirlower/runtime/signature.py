"""The arguments that a kernel takes, as plain data."""

import dataclasses
import json
from dataclasses import dataclass

Extent = int | str  # a string is a symbol or an expression; the same string has the same value throughout a call


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str
    shape: tuple[Extent, ...] | None = None  # None for a scalar or an opaque handle
    strides: tuple[Extent, ...] | None = None  # in elements; None if rows are contiguous
    alignment: int = 1  # of the first element, in bytes

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}" + ("" if self.shape is None else f"[{', '.join(map(str, self.shape))}]")


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]

    def to_json(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    def from_json(text: str) -> "Signature":
        name, rows = json.loads(text)
        parameters = [Parameter(*(tuple(value) if isinstance(value, list) else value for value in row)) for row in rows]  # type: ignore[arg-type]
        return Signature(name, tuple(parameters))

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"

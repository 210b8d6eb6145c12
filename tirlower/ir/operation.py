"""Typed calls: a dataclass on one side, a `T.tirlower.<name>(...)` call that prints and parses on the other."""

import dataclasses
import re
import types
from typing import Any, ClassVar, Self, dataclass_transform, get_origin

from tvm import ir, tirx
from tvm.tirx.script.builder.ir import register_script_namespace

from tirlower.ir.nodes import callee, find

_SCRIPT_NAMESPACE = types.SimpleNamespace()
_BY_NAME: dict[str, type["Operation"]] = {}
register_script_namespace("tirlower", _SCRIPT_NAMESPACE)


@dataclass_transform(frozen_default=True, eq_default=False)
class Operation:
    """Subclass it and list the call's arguments as fields. A last field that is a tuple takes the rest.

    Fields typed `int`, `bool` or `str` are compile-time constants, and read back as Python values.
    """

    name: ClassVar[str]
    result: ClassVar[str]

    def __init_subclass__(cls, result: str = "void", pure: bool = False) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        short = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        cls.name, cls.result = f"tirlower.{short}", result
        effect = tirx.CallEffectKind.Pure if pure else tirx.CallEffectKind.Opaque
        ir.register_op_attr(cls.name, "TCallEffectKind", effect.value)
        ir.register_op_attr(cls.name, "TScriptPrinterName", cls.name)
        setattr(_SCRIPT_NAMESPACE, short, lambda *arguments: cls._call(arguments))
        _BY_NAME[cls.name] = cls

    def expr(self) -> ir.Call:
        arguments: list[Any] = []
        for field in self._fields():
            value = getattr(self, field.name)
            arguments += value if get_origin(field.type) is tuple else [value]
        return self._call(arguments)

    def stmt(self) -> tirx.Stmt:
        return tirx.Evaluate(self.expr())

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    @classmethod
    def match(cls, node: Any) -> Self | None:
        """The operation that a call or an Evaluate holds, if it is of this class."""
        call = node.value if isinstance(node, tirx.Evaluate) else node
        kind = _BY_NAME.get(callee(call) or "")
        if kind is None or not issubclass(kind, cls):
            return None
        arguments = list(call.args)
        return kind(*(_read(field.type, arguments, at) for at, field in enumerate(kind._fields())))

    @classmethod
    def find(cls, root: Any) -> list[Self]:
        """Every operation of this class under `root`, in program order."""
        return [found for call in find(root, ir.Call) if (found := cls.match(call)) is not None]

    @classmethod
    def _fields(cls) -> tuple[dataclasses.Field[Any], ...]:
        return dataclasses.fields(cls)  # type: ignore[arg-type]

    @classmethod
    def _call(cls, arguments: Any) -> ir.Call:
        return ir.Call(cls.name, [_write(argument) for argument in arguments], ret_ty=cls.result)


def _write(value: Any) -> ir.Expr:
    if isinstance(value, str):
        return ir.StringImm(value)
    if isinstance(value, bool | int):
        return tirx.const(value, "bool" if isinstance(value, bool) else "int32")
    return value.asobject() if hasattr(value, "asobject") else value


def _read(kind: Any, arguments: list[ir.Expr], at: int) -> Any:
    if get_origin(kind) is tuple:
        return tuple(arguments[at:])
    return kind(arguments[at].value) if kind in (int, bool, str) else arguments[at]

"""Read a target as users write it. TVM itself parses only dicts."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from tvm.target import Target

from tirlower.errors import TargetError

ARCH = "sm_90a"
DEFAULT_TARGET = f"cuda -arch={ARCH}"
TargetLike: TypeAlias = str | Mapping[str, Any] | Target

_REMEDY = f'Write target="{DEFAULT_TARGET}".'
_OPTION = re.compile(r"[\s,]*-{0,2}([a-z][\w-]*)\s*[=\s]\s*([^\s,=-][^\s,=]*)")


def parse_target(target: TargetLike) -> Target:
    """A Hopper target with an LLVM host. `sm_90` becomes `sm_90a`, which the same GPUs run."""
    config = _config(target)
    kind = str(config.get("kind", "")).strip().lower()
    if kind != "cuda":
        raise TargetError(f"The target's kind is {kind!r}, but tirlower builds for CUDA only. {_REMEDY}")
    arch = str(config.get("arch", ARCH))
    if not re.fullmatch(r"(sm|compute)?[_-]?9\.?0a?", arch.strip().lower()):
        raise TargetError(f"The target's architecture is {arch!r}, but tirlower builds for Hopper only. {_REMEDY}")
    try:
        parsed = Target({**config, "kind": kind, "arch": ARCH, "host": config.get("host") or "llvm"})
    except (ValueError, TypeError, RuntimeError) as error:
        raise TargetError(f"TVM rejects the target {target!r}: {str(error).strip()} {_REMEDY}") from None
    if parsed.host.kind.name != "llvm":
        raise TargetError(f"The target's host is {parsed.host.kind.name!r}, but it must be llvm. Leave the host out.")
    return parsed


def _config(target: TargetLike) -> dict[str, Any]:
    if isinstance(target, Target):
        return dict(target.export())
    if isinstance(target, Mapping):
        return {str(key).strip().lower(): value for key, value in target.items()}
    if not isinstance(target, str):
        raise TargetError(f"A target is a string, a dict or a Target, not {type(target).__name__}. {_REMEDY}")
    text = target.strip().lower()
    try:
        if text.startswith("{"):
            return _config(json.loads(text))
        if text.startswith("nvidia/"):
            return _config(Target(text))
    except (ValueError, TypeError, RuntimeError) as error:
        raise TargetError(f"Cannot read the target {target!r}: {str(error).strip()}. {_REMEDY}") from None

    kind, rest = re.split(r"(?=[\s,-])|$", text, maxsplit=1)
    config: dict[str, Any] = {"kind": kind}
    while rest:
        option = _OPTION.match(rest)
        if option is None:
            raise TargetError(f"Cannot read {rest.strip()!r} in the target {target!r} as -name=value. {_REMEDY}")
        name, value = option[1].replace("-", "_"), option[2]
        if name in config:
            raise TargetError(f"The target {target!r} gives {name} twice. {_REMEDY}")
        config[name] = int(value) if value.isdecimal() else value
        rest = rest[option.end() :]
    return config

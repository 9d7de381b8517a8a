"""Notice when a run is resumed with a changed function.

A function's fingerprint covers its bytecode, and the values and functions that it refers to, as they are when the run
starts. So comments and layout don't count. Installed code counts by name alone, so that an upgrade stops no run.
"""

import dis
import hashlib
import inspect
import re
import site
import sys
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

import pj
from pj.config import FUNCTIONS, Config
from pj.runtime import ranks

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # each version compiles to other bytecode
INSTALLED = (str(Path(pj.__file__).parent), str(Path(dis.__file__).parent), *site.getsitepackages(), site.USER_SITE)
PLAIN = (str, bytes, int, float, complex, range, type(None))
MAX_VALUES = 10_000  # of an array


def fingerprints(config: Config) -> dict[str, Any]:
    """Rank 0's, on every rank. For each function, one of all that it refers to, and one of its source alone."""
    mine: dict[str, Any] = {"python": PYTHON}
    for key in FUNCTIONS:
        source: set[tuple[str, bytes]] = set()
        whole = _describe(getattr(config, key), {}, source)
        files = sorted((Path(file).read_bytes() if Path(file).is_file() else b"", code) for file, code in source)
        mine[key] = [hashlib.sha256(ascii(part).encode()).hexdigest() for part in (whole, files or whole)]
    return ranks.all_gather([mine])[0]


def changed(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if saved and saved["python"] != PYTHON:
        ranks.print0(f"warning: this run began with Python {saved['python']}, so its functions are compared by name")
        return []
    differing = [key for key in FUNCTIONS if key in saved and saved[key][0] != now[key][0]]
    edited = [key for key in differing if saved[key][1] != now[key][1]]
    for key in set(differing) - set(edited):  # such as a server's address, from the environment
        ranks.print0(f"warning: the {key} function's source is the same, but a value that it uses has changed")
    return edited


def _describe(value: Any, seen: dict[int, Any], source: set[tuple[str, bytes]]) -> Any:
    """Nested lists of plain values. `seen` keeps the objects alive, so that no id is reused. Fills `source`."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, tuple):
        return [_describe(item, seen, source) for item in value]
    if id(value) in seen:
        return "again"
    seen[id(value)] = value
    if isinstance(value, set | frozenset):  # their order differs between processes
        return sorted(ascii(_describe(item, seen.copy(), source)) for item in value)
    if isinstance(value, CodeType):
        source.add((value.co_filename, value.co_code))
    return _describe(_parts(value), seen, source)


def _parts(value: Any) -> Any:
    if isinstance(value, list | dict):
        return tuple(value.items() if isinstance(value, dict) else value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, np.ndarray | torch.Tensor):
        return tuple(value.shape), value.flatten()[:MAX_VALUES].tolist()
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, CodeType):  # dis doesn't look up the names of a call's keywords
        ops = (op for op in dis.get_instructions(value) if op.opname != "NOP")
        return tuple((op.opname, value.co_consts[op.arg or 0] if op.opname == "KW_NAMES" else op.argval) for op in ops)
    if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) and _is_installed(value):
        return (wrapped,)  # a library's decorator, such as functools.cache
    if _is_installed(value) and not isinstance(value, SimpleNamespace):
        return value.__name__ if isinstance(value, FunctionType | ModuleType | type) else type(value).__name__
    if isinstance(value, FunctionType):
        names = sorted(name for name in _global_names(value.__code__) if not name.startswith("__"))
        used = tuple(value.__globals__.get(name) for name in names)
        closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
        return value.__code__, value.__defaults__, value.__kwdefaults__, closure, used
    members = getattr(value, "__dict__", {}).items()  # of the user's own module, class or instance
    own = {name: item for name, item in members if not name.startswith("__") or inspect.isfunction(item)}
    return own, getattr(value, "__bases__", type(value))


def _global_names(code: CodeType) -> set[str]:
    nested = [_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}.union(*nested)


def _is_installed(value: Any) -> bool:
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
    else:
        owner = value if isinstance(value, type) else type(value)
        module = value if isinstance(value, ModuleType) else sys.modules.get(owner.__module__)
        if module is None:  # a config's class: the file was run, and not imported
            return False
        file = getattr(module, "__file__", None) or "<frozen"
    return file.startswith(("<frozen", *(f"{folder}/" for folder in INSTALLED)))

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
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import pj
from pj.config import FUNCTIONS, Config
from pj.runtime import ranks

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # each version compiles to other bytecode
INSTALLED = (str(Path(pj.__file__).parent), str(Path(dis.__file__).parent), *site.getsitepackages(), site.USER_SITE)
PLAIN = (str, bytes, int, float, complex, range, re.Pattern, type(None))


def fingerprints(config: Config) -> dict[str, str]:
    """Rank 0's, on every rank."""
    mine = {key: hashlib.sha256(ascii(_describe(getattr(config, key))).encode()).hexdigest() for key in FUNCTIONS}
    return ranks.all_gather([mine | {"python": PYTHON}])[0]


def changed(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    if saved and saved["python"] != PYTHON:
        ranks.print0(f"warning: this run began with Python {saved['python']}, so its functions are compared by name")
        return []
    return [key for key in saved if saved[key] != now[key]]


def _describe(root: Any) -> Any:
    seen: dict[int, Any] = {}  # holds the objects too, so that no id is reused

    def describe(value: Any) -> Any:
        if isinstance(value, PLAIN):
            return value.pattern if isinstance(value, re.Pattern) else value
        if isinstance(value, tuple):
            return [describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(ascii(_describe(item)) for item in value)  # their order differs between processes
        if id(value) in seen:
            return "again"
        seen[id(value)] = value
        return describe(parts(value))

    def parts(value: Any) -> Any:
        if isinstance(value, list | dict):
            return tuple(value.items() if isinstance(value, dict) else value)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, CodeType):
            return tuple((op.opname, op.argval) for op in dis.get_instructions(value) if op.opname != "NOP")
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) and _is_installed(value):
            return (wrapped,)  # a library's decorator, such as functools.cache
        if _is_installed(value):
            return value.__name__ if isinstance(value, FunctionType | ModuleType | type) else type(value).__name__
        if isinstance(value, FunctionType):
            names = sorted(name for name in _global_names(value.__code__) if not name.startswith("__"))
            used = tuple(value.__globals__.get(name) for name in names)
            closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
            return value.__code__, value.__defaults__, value.__kwdefaults__, closure, used
        members = getattr(value, "__dict__", {}).items()  # of the user's own module, class or instance
        own = {name: item for name, item in members if not name.startswith("__") or inspect.isfunction(item)}
        return own, getattr(value, "__bases__", type(value))

    return describe(root)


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

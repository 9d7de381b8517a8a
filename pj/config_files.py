"""Build a Config from a Python file, the files that it names as its `base`, and --key=value flags."""

import argparse
import difflib
import os
import runpy
import symtable
import sys
from collections import ChainMap
from contextlib import redirect_stdout
from itertools import dropwhile
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any, get_args

from pydantic import ValidationError

from pj.config import DESCRIPTIONS, TYPES, Config
from pj.data.cells import as_list
from pj.data.splits import data_files
from pj.runtime import HOME
from pj.runtime.errors import HubUnreachable, UserError
from pj.runtime.settings import describe, flag_of

Settings = dict[str, Any]

SHIPPED = {path.stem: path for path in sorted(HOME.glob("configs/*.py"))}
FILE_KEYS = [*TYPES, "base"]
FUNCTION_KEYS = ("columns", "prepare", "reward", "advantages", "policy_loss", "lr_schedule")


def from_command_line(argv: list[str] | None = None) -> tuple[Config, bool]:
    """Return the config that the arguments describe, and whether this is a dry run."""
    arguments = _parse_arguments(argv)
    flags = {key: _from_flag(key, text) for key, text in vars(arguments).items() if key in TYPES and text is not None}
    files, paths = _read_with_bases(arguments.config)
    if arguments.base:  # --base replaces the last base, or becomes the base of a config that has none
        bases, base_paths = _read_with_bases(arguments.base)
        kept = files[:-1] if len(files) > 1 else files
        files = kept + bases
        paths += base_paths

    layers = [flags, *files]  # the first that sets a key wins
    layers.insert(0, _validation_for(layers))
    origin = f"{arguments.config} with its overrides" if flags else arguments.config
    try:
        config = Config(**ChainMap(*layers), files=tuple(paths))
    except ValidationError as error:
        raise UserError(f"{origin}: {describe(error)}") from None
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    return config, arguments.dry_run


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train a judge with GRPO.",
        usage="%(prog)s CONFIG [--key=value ...] [--dry_run]",
        epilog="docs/config.md has the keys' defaults.",
        allow_abbrev=False,
    )
    parser.add_argument("config", nargs="?", help=f"a Python file of settings, or one of {', '.join(SHIPPED)}")
    parser.add_argument("--base", help="a recipe to build on, in place of CONFIG's last base")
    parser.add_argument("--dry_run", action="store_true", help="check the data, estimate memory and time, and stop")
    for key, kind in TYPES.items():
        options: dict[str, Any] = {"nargs": "+"} if key == "columns" else {}
        if kind in (bool, bool | None):  # the bare flag means True
            options = {"nargs": "?", "const": True}
        parser.add_argument(f"--{key}", metavar="X", help=DESCRIPTIONS[key].replace("%", "%%"), **options)
    arguments, unknown = parser.parse_known_args(argv)
    for word in unknown:
        if word.startswith("--"):
            raise _unknown_key(word[2:].partition("=")[0], "the command line")
    if unknown or arguments.config is None:
        raise UserError(f"give one config, then overrides as --key=value: {parser.prog} tiny --lr=3e-4")
    return arguments


def _from_flag(key: str, text: Any) -> Any:
    """Convert a flag's text to its key's type."""
    if not isinstance(text, str):
        return text
    if key in ("train_data", "val_data") and ("," in text or text.startswith("[")) and not os.path.exists(text):
        return _split_names(text)
    if key == "benchmarks":
        return _split_names(text)
    if text.lower() == "none" and NoneType in get_args(TYPES[key]):
        return None
    try:
        return flag_of(TYPES[key])(text)
    except argparse.ArgumentTypeError as error:
        raise UserError(f"--{key}: {error}") from None


def _split_names(text: str) -> list[str]:
    """Read a,b or ['a', 'b']."""
    return [name.strip(" '\"") for name in text.strip("[]").split(",") if name.strip()]


def _read_with_bases(name: str) -> tuple[list[Settings], list[Path]]:
    """Return the settings of a config and then of each `base` in turn, and their files."""
    paths = [_find(name, Path())]
    files = [_read_file(paths[0])]
    while (base := files[-1].pop("base", None)) is not None:
        paths.append(_find(str(base), paths[-1].parent, prefix=f"{paths[-1]}: its base "))
        if any(map(paths[-1].samefile, paths[:-1])):
            raise UserError(f"{' builds on '.join(map(str, paths))}, which is a circle: change a `base`")
        files.append(_read_file(paths[-1]))
    return files, paths


def _find(name: str, folder: Path, prefix: str = "") -> Path:
    """Prefer a file of that name to a shipped config."""
    path = folder / name if (folder / name).is_file() else SHIPPED.get(name)
    if path is None:
        raise UserError(f"{prefix}{name}: no such config file. Give a path, or one of the shipped {', '.join(SHIPPED)}")
    return path


def _read_file(path: Path) -> Settings:
    """Run a config, and return the keys that it sets. An exception in it shows its own traceback."""
    sys.path.append(str(path.resolve().parent))  # so that it can import a reward from the file beside it
    with redirect_stdout(sys.stderr):  # stdout is for a dry run's JSON
        names = runpy.run_path(str(path))
    symbols = symtable.symtable(path.read_text("utf-8-sig"), str(path), "exec").get_symbols()
    assigned = [symbol.get_name() for symbol in symbols if symbol.is_assigned()]
    for name in assigned:
        if name in names and name not in FILE_KEYS and not name.startswith("_"):
            raise _unknown_key(name, str(path))

    def is_setting(key: str) -> bool:
        """`from mine import reward` sets a key, but `from random import seed` doesn't."""
        if key in assigned:
            return True
        return key in FUNCTION_KEYS if callable(names[key]) else not isinstance(names[key], ModuleType)

    return {key: names[key] for key in FILE_KEYS if key in names and is_setting(key)}


def _unknown_key(key: str, where: str) -> UserError:
    common_name = key.replace("learning_rate", "lr").replace("warmup_", "sft_")
    [nearest] = difflib.get_close_matches(common_name, [*FILE_KEYS, "dry_run"], n=1, cutoff=0)
    return UserError(f"{where}: unknown key '{key}'. Did you mean '{nearest}'? docs/config.md lists the keys")


def _validation_for(layers: list[Settings]) -> Settings:
    """A recipe's val_data belongs to its train_data. Other data is validated on its own split, if it has one."""
    recipe = ChainMap(*dropwhile(lambda layer: "val_data" not in layer, layers)) or vars(Config())
    train_data = ChainMap(*layers).get("train_data")
    if train_data is None or recipe["val_data"] is None:
        return {}
    if _paths(train_data) == _paths(recipe.get("train_data", train_data)):
        return {}
    sources = [source for source in as_list(train_data) if isinstance(source, str) and _has_validation_split(source)]
    return {"val_data": sources[0] if len(sources) == 1 else sources or None}


def _paths(sources: Any) -> list[str]:
    return [os.path.normpath(str(source)) for source in as_list(sources)]


def _has_validation_split(source: str) -> bool:
    try:
        return data_files(source, "validation") != data_files(source, "train")
    except HubUnreachable:
        return True  # loading it will report that
    except UserError:
        return False

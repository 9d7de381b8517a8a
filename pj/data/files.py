"""Fetch a hub repository, and read a file's rows. Slow libraries are imported where they are used."""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from pj.data.cells import Row
from pj.data.tables import csv_rows, workbook_rows
from pj.runtime import ranks
from pj.runtime.errors import HubUnreachable, UnusableRow, UserError, first_line

BINARY_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
SUFFIXES = (".jsonl", ".json", *BINARY_SUFFIXES, *TABLE_SUFFIXES)
DOWNLOAD = re.compile(r".*?/(datasets--[^/]+/snapshots/[^/]+|perception-judge/MLLM-Judge)")  # what we have fetched


def local_or_hub(name: str, kind: str, patterns: list[str] | None = None) -> Path:
    """Return the path if it exists, else a local copy of the hub's `kind` ("model" or "dataset") of that name."""
    return ranks.once_per_node(lambda: _find_or_download(name, kind, patterns))


def _find_or_download(name: str, kind: str, patterns: list[str] | None) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.suffix in SUFFIXES:
        raise UserError(f"{name}: no such file or folder. Check the path; a {kind} on the hub is named owner/name")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError

    # A model's subfolders hold other formats, or whole checkpoints. Only an adapter_config.json there matters.
    subfolders = ["*/[!a]*", "*/*.safetensors", "consolidated*"] if kind == "model" else None
    try:
        return Path(snapshot_download(name, repo_type=kind, allow_patterns=patterns, ignore_patterns=subfolders))
    except Exception as error:  # the hub client passes on its HTTP library's errors, which vary by version
        is_wrong_name = isinstance(error, RepositoryNotFoundError) or path.parent.is_dir()  # as in data/typo
        raise (UserError if is_wrong_name else HubUnreachable)(
            f"{name}: no such file or folder, and the hub gave no {kind} of that name ({first_line(error)}). "
            "Check the name, the network, HF_TOKEN and the free space in HF_HOME"
        ) from None


def leaves_download(path: Path, folder: Path) -> bool:
    """Whether `folder` is in a downloaded data set, and `path` is not. A stranger's data mustn't name our files."""
    download = DOWNLOAD.match(os.path.abspath(folder))
    return bool(download and not Path(os.path.abspath(path)).is_relative_to(download[0]))


def read_rows(path: Path, columns: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (where, row), with an UnusableRow for a broken row. The user's `columns` help to find a table's header."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES or not path.is_file():
        raise UserError(f"{path}: expected an ordinary file ending in {', '.join(SUFFIXES)}")
    try:
        for place, row in _rows(path, suffix, columns):
            yield f"{path}, {place}", row
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not {error.encoding.upper()} at {error.object[max(0, error.start - 20) : error.end + 20]!r}, "
            'so its encoding may be an older one such as cp1252. Save it as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    except (OSError, ValueError, RecursionError, NotImplementedError) as error:
        raise UserError(f"{path} can't be read: {first_line(error)}. docs/data.md has the layouts") from None


def as_object(row: Any) -> Row:
    """Return a row from `read_rows` if it is a dict, and raise UnusableRow otherwise."""
    if not isinstance(row, dict):
        raise row if isinstance(row, UnusableRow) else UnusableRow(f"expected an object, not a {type(row).__name__}")
    return row


def parse_line(line: str | bytes) -> Any:
    """Parse a line of JSON. If that fails, an UnusableRow is returned, not raised."""
    try:
        return json.loads(line, object_pairs_hook=_without_repeated_keys)
    except (ValueError, RecursionError) as error:
        remedy = "write each backslash twice" if "escape" in str(error) else "write one whole case per line"
        return UnusableRow(f"the line is not valid JSON ({getattr(error, 'msg', error)}); {remedy}")


def _rows(path: Path, suffix: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    if suffix == ".xlsx":
        yield from workbook_rows(path, columns)
    elif suffix in BINARY_SUFFIXES:
        rows = (row for batch in _batches(path, suffix) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows))
    else:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding) as file:
            yield from csv_rows(file.read(), columns) if suffix in TABLE_SUFFIXES else _json_rows(file, suffix)


def _batches(path: Path, suffix: str) -> Iterator[Any]:
    """Read a few rows at a time. Mapping the file, as `datasets` does, would keep its pictures in memory."""
    import pyarrow.parquet

    with pyarrow.OSFile(str(path)) as file:
        is_feather = file.read(6) == b"ARROW1"
        file.seek(0)
        if suffix == ".parquet":
            yield from pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(8)
        elif is_feather:  # as pandas writes it; `datasets` writes a stream
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)


def _json_rows(file: IO[str], suffix: str) -> Iterator[tuple[str, Any]]:
    """Read an array of rows, an object of rows by their ids, or JSON Lines."""
    is_array = file.read(2**16).lstrip().startswith("[")
    file.seek(0)
    try:
        whole = json.load(file, object_pairs_hook=_without_repeated_keys) if is_array or suffix == ".json" else None
    except json.JSONDecodeError as error:
        if is_array or error.msg != "Extra data":
            raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg})") from None
        whole = None
    if isinstance(whole, list):
        yield from ((f"row {number}", row) for number, row in enumerate(whole))
    elif isinstance(whole, dict) and "__normalized__" not in whole and {*map(type, whole.values())} == {dict}:
        yield from ((f"key {key!r}", {"id": key} | row) for key, row in whole.items())
    elif isinstance(whole, UnusableRow):
        raise ValueError(whole)
    elif whole is not None:
        yield "line 1", whole
    else:
        file.seek(0)
        lines = enumerate((line.removeprefix("\ufeff") for line in file), 1)  # joined files keep byte-order marks
        yield from ((f"line {number}", parse_line(line)) for number, line in lines if line.strip())


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> Row | UnusableRow:
    """json would keep the last of a key's values. Only a comment may be repeated with another."""
    row = dict(pairs)
    for key, value in pairs:
        if row[key] is not value and row[key] != value and not re.search(r"(?i)comment|^\W*$", key):
            return UnusableRow(f"the key {key!r} is there twice, with different values; keep one")
    return row

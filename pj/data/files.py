"""Fetch a hub repository, and read a file's raw rows.

Slow libraries are imported where they are used, so that --help needn't wait for them.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pj.data import text_rows
from pj.runtime import ranks
from pj.runtime.errors import HubUnreachable, UnusableRow, UserError, first_line

BINARY_SUFFIXES = (".parquet", ".arrow")
DATA_SUFFIXES = (".jsonl", ".json", *BINARY_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
SUFFIXES = DATA_SUFFIXES + TABLE_SUFFIXES
BUILT_FORMAT_KEY = b"perception_judge_format"  # in the metadata of the data builder's files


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


def read_rows(path: Path, columns: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (where, row), with an UnusableRow for a broken row. The user's `columns` help to find a table's header."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: expected a file ending in {', '.join(SUFFIXES)}")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not an ordinary file. Save its rows in one")
    try:
        for place, row in _rows(path, suffix, columns):
            yield f"{path}, {place}", row
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not {error.encoding.upper()} at {error.object[max(0, error.start - 20) : error.end + 20]!r}, "
            'so its encoding may be an older one such as cp1252. Save it as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} can't be read: {first_line(error)}. docs/data.md has the layouts and limits") from None


def as_object(row: Any, expected: str = "an object") -> dict[str, Any]:
    """Return a row from `read_rows` if it is a dict, and raise UnusableRow otherwise."""
    if not isinstance(row, dict):
        raise row if isinstance(row, UnusableRow) else UnusableRow(f"expected {expected}")
    return row


def as_list(value: Any) -> list[Any]:
    """Give a single value as a list of one, and None as an empty list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def is_unicode(text: str) -> bool:
    """Whether the text has no lone surrogate, which JSON can encode but tokenizers and parquet reject."""
    return not re.search("[\ud800-\udfff]", text)


def _rows(path: Path, suffix: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    if suffix == ".xlsx":
        from pj.data.workbooks import workbook_rows

        yield from workbook_rows(path, columns)
    elif suffix in BINARY_SUFFIXES:
        import pyarrow

        try:
            for number, row in enumerate(_parquet_rows(path) if suffix == ".parquet" else _arrow_rows(path)):
                yield f"row {number}", row
        except pyarrow.ArrowException as error:
            raise ValueError(first_line(error)) from None
    else:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding) as file:
            if suffix in TABLE_SUFFIXES:
                yield from text_rows.table_rows(file, columns)
            else:
                yield from text_rows.json_rows(file, may_be_one_object=suffix == ".json")


def _arrow_rows(path: Path) -> Iterator[Any]:
    """Read a batch at a time. Mapping the file, as `datasets` does, would keep its pictures in memory."""
    import pyarrow

    with pyarrow.OSFile(str(path)) as file:
        is_feather = file.read(6) == b"ARROW1"  # as pandas writes it; `datasets` writes a stream
        file.seek(0)
        if is_feather:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from _rows_of(batches, text_rows.ROW_SIZE)


def _parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, buffer_size=text_rows.CHUNK, pre_buffer=False)  # not a row group at once
    is_built = BUILT_FORMAT_KEY in (file.schema_arrow.metadata or {})  # the builder embeds any image it can read
    limit = math.inf if is_built else text_rows.ROW_SIZE
    for group in range(file.num_row_groups):
        index = file.metadata.row_group(group)
        if index.total_byte_size > max(1, index.num_rows) * limit:
            yield from (_too_large("its row group's rows are, on average,", limit) for _ in range(index.num_rows))
        else:  # in small batches, as one Arrow array can't hold over 2 GB of images
            yield from _rows_of(file.iter_batches(batch_size=8, row_groups=[group]), limit)


def _rows_of(batches: Iterable[Any], limit: float) -> Iterator[Any]:
    for batch in batches:
        for row in (batch.slice(i, 1) for i in range(len(batch))):
            yield row.to_pylist()[0] if row.nbytes <= limit else _too_large("it is", limit)


def _too_large(subject: str, limit: float) -> UnusableRow:
    return UnusableRow(f"{subject} over the limit of {limit:,} bytes; give images as paths")

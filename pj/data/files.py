"""Find a data set (file, folder or hub name) and read its raw rows.

pyarrow and the hub client are imported where they are used, so that --help needn't wait for them.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pj.data import text_rows
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError, first_line

DATA_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".json", ".parquet"), (".csv", ".tsv")
SUFFIXES = DATA_SUFFIXES + TABLE_SUFFIXES
BUILT_FORMAT_KEY = b"perception_judge_format"  # in the metadata of the data builder's files
SPLIT_NAMES = {"train": ["train"], "validation": ["validation", "valid", "val", "dev", "test"], "test": ["test"]}


def local_or_hub(name: str, kind: str, patterns: list[str] | None = None) -> Path:
    """The path itself if it exists, else a local copy of the hub's `kind` ("model" or "dataset") of that name."""
    return ranks.once_per_node(lambda: _find_or_download(name, kind, patterns))


def _find_or_download(name: str, kind: str, patterns: list[str] | None) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.suffix in SUFFIXES:
        raise UserError(f"{name}: no such file or folder. Check the path; a {kind} on the hub is named owner/name")
    from huggingface_hub import snapshot_download

    subfolders = ["*/*"] if kind == "model" else None  # they hold other formats, or whole checkpoints
    try:
        return Path(snapshot_download(name, repo_type=kind, allow_patterns=patterns, ignore_patterns=subfolders))
    except Exception as error:  # the hub client passes on its HTTP library's errors, which vary by version
        raise UserError(
            f"{name}: no such file or folder, and the hub gave no {kind} of that name ({first_line(error)}). "
            "Check the name, the network, HF_TOKEN and the free space in HF_HOME"
        ) from None


def data_files(source: str, split: str) -> list[Path]:
    """In a folder, the files named after the split: train.jsonl, data/train-00000.parquet, train/0.parquet."""
    root = local_or_hub(source, "dataset")
    if not root.is_dir():
        return [root]
    everything = sorted([*root.glob("*"), *root.glob("*/*")])
    # CSV and TSV come last, since a table next to other data files is usually an export of them.
    for suffixes, name in product([DATA_SUFFIXES, TABLE_SUFFIXES], SPLIT_NAMES[split]):
        files = [path for path in everything if path.suffix.lower() in suffixes]
        shard = re.compile(rf"{name}([-_]\d.*)?", re.IGNORECASE)
        named = [path for path in files if any(map(shard.fullmatch, path.relative_to(root).with_suffix("").parts))]
        if len({path.suffix for path in named}) > 1:
            raise UserError(f"{source}: its {split} split is there in several formats. Name the one file to use")
        if named:
            return named
    raise UserError(f"{source}: found no {split}.jsonl, .json, .parquet, .csv or .tsv in it. Name the file to use")


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """(where, row) for each row of JSON Lines, a JSON array, parquet or CSV. A broken row gives an UnusableRow."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: expected a file ending in {', '.join(SUFFIXES)}")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not an ordinary file. Save its rows in one")
    try:
        for place, row in _parquet_rows(path) if suffix == ".parquet" else _text_rows(path):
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


def is_unicode(text: str) -> bool:
    """JSON can encode a lone surrogate, which tokenizers and parquet reject."""
    return not re.search("[\ud800-\udfff]", text)


def _text_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding) as file:
        read = text_rows.table_rows if path.suffix.lower() in TABLE_SUFFIXES else text_rows.json_rows
        yield from read(file)


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        is_built = BUILT_FORMAT_KEY in (file.schema_arrow.metadata or {})  # the builder embeds any image it can read
        limit = math.inf if is_built else text_rows.ROW_SIZE
        rows = (row for group in range(file.num_row_groups) for row in _row_group(file, group, limit))
        yield from ((f"row {number}", row) for number, row in enumerate(rows))
    except pyarrow.ArrowException as error:
        raise ValueError(first_line(error)) from None


def _row_group(file: Any, group: int, limit: float) -> Iterator[Any]:
    too_large = f"over the limit of {limit:,} bytes; give images as paths"
    index = file.metadata.row_group(group)
    if index.total_byte_size > max(1, index.num_rows) * limit:
        yield from (UnusableRow(f"its row group's rows are, on average, {too_large}") for _ in range(index.num_rows))
        return
    # In small batches, as one Arrow array can't hold over 2 GB of images.
    for batch in file.iter_batches(batch_size=8, row_groups=[group]):
        for row in (batch.slice(i, 1) for i in range(len(batch))):
            yield row.to_pylist()[0] if row.nbytes <= limit else UnusableRow(f"it is {too_large}")

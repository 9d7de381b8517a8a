"""Find a data set (file, folder or hub name) and read its rows, whatever they hold."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from huggingface_hub import snapshot_download

from pj import ranks
from pj.errors import UnusableRow, UserError, first_line

SUFFIXES = (".jsonl", ".json", ".parquet")
SPLIT_NAMES = {"train": ["train"], "validation": ["validation", "valid", "val", "dev", "test"], "test": ["test"]}


def local_or_hub(name: str, kind: str, patterns: list[str] | None = None) -> Path:
    """The path itself if it exists, else a local copy of the hub's `kind` ("model" or "dataset") of that name."""
    return ranks.once_per_node(lambda: _find(name, kind, patterns))


def _find(name: str, kind: str, patterns: list[str] | None) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.suffix in SUFFIXES:
        raise UserError(f"{name}: no such file or folder. Check the path; a {kind} on the hub is named owner/name")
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
    if root.is_file():
        return [root]
    files = sorted(path for path in [*root.glob("*"), *root.glob("*/*")] if path.suffix.lower() in SUFFIXES)
    for name in SPLIT_NAMES[split]:
        shard = re.compile(rf"{name}([-_]\d.*)?", re.IGNORECASE)
        named = [path for path in files if any(map(shard.fullmatch, path.relative_to(root).with_suffix("").parts))]
        if len({path.suffix for path in named}) > 1:
            raise UserError(f"{source}: its {split} split is there in several formats. Name the one file to use")
        if named:
            return named
    raise UserError(f"{source}: found no {split}.jsonl, {split}.json or {split}.parquet in it. Name the file to use")


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """(where, row) for each row of JSON Lines, a JSON array or parquet. A broken line gives an UnusableRow."""
    try:
        if path.suffix.lower() == ".parquet":
            # In small batches, as one Arrow array can't hold over 2 GB of images.
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=64)
            rows = (row for batch in batches for row in batch.to_pylist())
        elif path.suffix.lower() not in SUFFIXES:
            raise UserError(f"{path}: expected a file ending in {', '.join(SUFFIXES)}")
        elif next((line for line in _lines(path) if line.strip()), "").lstrip().startswith("["):
            rows = json.loads("".join(_lines(path)))
        else:
            yield from _json_lines(path)
            return
        for number, row in enumerate(rows):
            yield f"{path}, row {number}", row
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} can't be read: {first_line(error)}. Save it as UTF-8 JSON or as parquet") from None


def as_object(row: Any, expected: str = "an object") -> dict[str, Any]:
    """A row from `read_rows`, or else why it is none."""
    if not isinstance(row, dict):
        raise row if isinstance(row, UnusableRow) else UnusableRow(f"expected {expected}")
    return row


def is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which no tokenizer or parquet file takes."""
    return not re.search("[\ud800-\udfff]", text)


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding) as lines:
        yield from lines


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError as error:
                row = UnusableRow(f"the line is not valid JSON ({first_line(error)}); write one whole case per line")
            yield f"{path}, line {number}", row

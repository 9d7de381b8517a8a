"""Hold out the validation images, and write train.parquet and validation.parquet."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pj.builders.draft import Draft, Store
from pj.builders.duplicates import NearDuplicates, fingerprint
from pj.builders.splits import BUILDER, FORMAT, MAX_VALIDATION_IMAGES, SPLITS, choose_split
from pj.data.files import BUILT_FORMAT_KEY
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.outputs import record_output
from pj.runtime.storage import catch_disk_errors, require_known_format

GROUP_ROWS = 4096  # in a parquet row group, which is held in memory
GROUP_BYTES = 2**25
TEXTS = pa.list_(pa.string())
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),
        "question": pa.string(),
        "responses": TEXTS,
        **dict.fromkeys(["ranking", "answer", "source", "origin", "generator", "labelled"], pa.string()),
        **dict.fromkeys(["facts", "changed_facts", "paraphrased_by"], TEXTS),
    },
    metadata={BUILT_FORMAT_KEY: str(FORMAT)},
)


def is_ours(path: Path) -> bool:
    try:
        require_known_format(path, int(pq.read_schema(path).metadata[BUILT_FORMAT_KEY]), FORMAT)
    except (OSError, pa.ArrowException, KeyError, TypeError):
        return False
    return True


def write_splits(out: Path, store: Store, validation_share: float) -> None:
    """Write both files in full before either replaces an older one."""
    partial = {split: out / f"{split}.parquet.partial" for split in SPLITS}
    try:
        _hold_out(store, validation_share)
        for split, path in partial.items():
            with catch_disk_errors(out), pq.ParquetWriter(path, SCHEMA, write_statistics=False) as file:
                for rows in _row_groups(store.triplets(split)):
                    file.write_table(pa.Table.from_pylist(rows, SCHEMA))
    except (UnusableRow, FileNotFoundError) as error:
        raise UserError(f"an image has changed during the build ({error}): run the same command again") from None
    for split, path in partial.items():
        record_output(out / f"{split}.parquet", BUILDER, content=path)
        path.replace(out / f"{split}.parquet")


def _hold_out(store: Store, share: float) -> None:
    subjects = store.subjects()
    wanted = max(1, round(share * subjects)) if share else 0
    chosen = store.sample_of_subjects(min(wanted, MAX_VALIDATION_IMAGES, subjects - 1))
    held_out = NearDuplicates(fingerprint(image) for draft in chosen for image in draft.images)
    store.assign_splits(lambda draft: choose_split(draft, held_out))
    if not store.split_sizes()["train"]:
        raise UserError("near-duplicates of the validation images leave none to train on: lower --validation_share")


def _row_groups(drafts: Iterable[Draft]) -> Iterator[list[dict[str, Any]]]:
    rows = []
    size = 0
    for row in map(_row, drafts):
        rows.append(row)
        size += sum(len(image["bytes"]) for image in row["images"])
        if len(rows) == GROUP_ROWS or size > GROUP_BYTES:
            yield rows
            rows = []
            size = 0
    if rows:
        yield rows


def _row(draft: Draft) -> dict[str, Any]:
    images = [{"bytes": i.read_bytes(), "path": i.name} if isinstance(i, Path) else {"bytes": i} for i in draft.images]
    known = {"images": images, "ranking": "ABC", "origin": Path(draft.where).name, "labelled": "model-labelled"}
    return {name: known.get(name) or getattr(draft, name) for name in SCHEMA.names}

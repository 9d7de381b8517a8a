"""train.parquet and validation.parquet. Rows are split by image, so no image or near-duplicate is in both."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pj.data.files import BUILT_FORMAT_KEY
from pj.ppjd.draft import Draft, Drop, Store
from pj.ppjd.duplicates import NearDuplicates, fingerprint
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.storage import catch_disk_errors, read_stored, require_known_format

FORMAT = 1
SPLITS = ("train", "validation")
MAX_VALIDATION_IMAGES = 1000  # every row is compared with all of them
GROUP_ROWS, GROUP_BYTES = 4096, 2**25  # of a parquet row group, which is held in memory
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


def is_built_parquet(path: Path) -> bool:
    try:
        require_known_format(path, int(pq.read_schema(path).metadata[BUILT_FORMAT_KEY]), FORMAT)
    except (OSError, pa.ArrowException, KeyError, TypeError):
        return False
    return True


def check_overwrite(out: Path, source: str, is_ours: Callable[[Path], bool] = is_built_parquet) -> None:
    """Refuse to replace files that this command didn't build, or built from another source."""
    if (out / "summary.json").exists():
        built_from = read_stored(out / "summary.json", FORMAT).get("settings", {}).get("source", "")
        if Path(built_from).resolve() != Path(source).resolve():
            raise UserError(f"{out} was built from {built_from}: choose another --out, or delete its summary.json")
    for path in (path for split in SPLITS for path in out.glob(f"{split}.*") if path.suffix != ".partial"):
        if not path.is_file() or not is_ours(path):
            raise UserError(f"{path} was not built by this command: move it, or choose another --out")


def write_splits(out: Path, store: Store, validation_share: float) -> None:
    """Neither file is replaced until both are fully written."""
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
        path.replace(out / f"{split}.parquet")


def split_of_draft(draft: Draft, held_out: NearDuplicates) -> str:
    splits = {"validation" if fingerprint(image) in held_out else "train" for image in draft.images}
    if len(splits) > 1:
        raise Drop("only some of its images are held out for validation")
    return splits.pop()


def _hold_out(store: Store, share: float) -> None:
    subjects = store.subjects()
    wanted = max(1, round(share * subjects)) if share else 0
    chosen = store.sample_of_subjects(min(wanted, MAX_VALIDATION_IMAGES, subjects - 1))
    held_out = NearDuplicates(fingerprint(image) for draft in chosen for image in draft.images)
    store.assign_splits(lambda draft: split_of_draft(draft, held_out))
    if not store.split_sizes()["train"]:
        raise UserError("near-duplicates of the validation images leave none to train on: lower --validation_share")


def _row_groups(drafts: Iterable[Draft]) -> Iterator[list[dict[str, Any]]]:
    rows, size = [], 0
    for row in map(_row, drafts):
        rows.append(row)
        size += sum(len(image["bytes"]) for image in row["images"])
        if len(rows) == GROUP_ROWS or size > GROUP_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _row(draft: Draft) -> dict[str, Any]:
    images = [{"bytes": i.read_bytes(), "path": i.name} if isinstance(i, Path) else {"bytes": i} for i in draft.images]
    known = {"images": images, "ranking": "ABC", "origin": Path(draft.where).name, "labelled": "model-labelled"}
    return {name: known.get(name) or getattr(draft, name) for name in SCHEMA.names}

"""Holds every row's fate on disk until all are known, and then splits the triplets by image and writes them."""

import base64
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pj.errors import UnusableRow, UserError
from pj.images import digest
from pj.ppjd.draft import Draft, Drop
from pj.ppjd.lookalikes import Lookalikes, fingerprint
from pj.storage import read_stored, require_known_format, writing

FORMAT, FORMAT_KEY = 1, b"perception_judge_format"
SPLITS = ("train", "validation")
MOST_VALIDATION_IMAGES = 1000  # every row is compared with all of them
GROUP_ROWS, GROUP_BYTES = 4096, 2**25  # of a parquet row group, which is held in memory
TEXTS = pa.list_(pa.string())
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),
        **{"question": pa.string(), "responses": TEXTS, "ranking": pa.string(), "answer": pa.string()},
        **{"source": pa.string(), "origin": pa.string(), "generator": pa.string(), "labelled": pa.string()},
        **{"facts": TEXTS, "changed_facts": TEXTS, "paraphrased_by": TEXTS},
    },
    metadata={FORMAT_KEY: str(FORMAT)},
)


def require_ours(out: Path, source: str) -> None:
    """Building replaces its files, so they must not be somebody's own, nor built from another source."""
    if (out / "summary.json").exists():
        built_from = read_stored(out / "summary.json", FORMAT).get("settings", {}).get("source", "")
        if Path(built_from).resolve() != Path(source).resolve():
            raise UserError(f"{out} was built from {built_from}: choose another --out, or delete its summary.json")
    for path in (path for split in SPLITS for path in out.glob(f"{split}.*") if path.suffix != ".partial"):
        try:
            require_known_format(path, int(pq.read_schema(path).metadata[FORMAT_KEY]), FORMAT)
        except (OSError, pa.ArrowException, KeyError, TypeError):
            raise UserError(f"{path} was not built by this command: move it, or choose another --out") from None


class Store:
    """In a nameless database, which goes when the process does. A rerun fills it again from the saved replies."""

    def __init__(self) -> None:
        self.db = sqlite3.connect("")
        self.db.executescript(
            "CREATE TABLE seen (key TEXT PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE kept (subject TEXT, draft TEXT);"
            "CREATE TABLE dropped (place TEXT, reason TEXT, detail TEXT)"
        )

    def require_new(self, draft: Draft) -> None:
        """MMPR holds each question many times, with other rejected answers."""
        key = digest(ascii((draft.subject, draft.question)).encode())
        if not self.db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount:
            raise Drop("an earlier row has the same image and question")

    def add(self, draft: Draft) -> None:
        if draft.dropped:
            texts = (draft.where, draft.dropped.reason, draft.dropped.detail)
            self.db.execute(
                "INSERT INTO dropped VALUES (?, ?, ?)", [t.encode(errors="replace").decode() for t in texts]
            )
        else:
            images = [{"path": str(i)} if isinstance(i, Path) else base64.b64encode(i).decode() for i in draft.images]
            self.db.execute(
                "INSERT INTO kept VALUES (?, ?)", [draft.subject, json.dumps(vars(draft) | {"images": images})]
            )

    def dropped(self) -> Iterator[dict[str, str]]:
        for row in self.db.execute("SELECT * FROM dropped"):
            yield dict(zip(["where", "reason", "detail"], row, strict=True))

    def reasons(self) -> list[tuple[str, int, str]]:
        """Each with its number of rows, and the first of them."""
        query = "SELECT reason, count(*), place, detail, min(rowid) FROM dropped GROUP BY reason ORDER BY 2 DESC, 1"
        rows = self.db.execute(query)
        return [(reason, count, f"{where}: {detail}" if detail else where) for reason, count, where, detail, _ in rows]

    def split(self, validation_share: float) -> Iterator[tuple[str, Draft]]:
        """A row follows its images, and their resized copies. Digests are in no order, so the lowest are a sample."""
        [[subjects]] = self.db.execute("SELECT count(DISTINCT subject) FROM kept")
        wanted = max(1, round(validation_share * subjects)) if validation_share else 0
        limit = min(wanted, MOST_VALIDATION_IMAGES, subjects - 1)
        chosen = self._drafts(f"SELECT min(draft) FROM kept GROUP BY subject ORDER BY subject LIMIT {limit}")
        held_out = Lookalikes(fingerprint(image) for draft in chosen for image in draft.images)
        for draft in self._drafts("SELECT draft FROM kept"):
            sides = {SPLITS[fingerprint(image) in held_out] for image in draft.images}
            if len(sides) == 1:
                yield sides.pop(), draft
            else:
                draft.dropped = Drop("only some of its images are held out for validation")
                self.add(draft)

    def _drafts(self, query: str) -> Iterator[Draft]:
        for [text] in self.db.execute(query):
            fields = json.loads(text)
            images = tuple(Path(i["path"]) if isinstance(i, dict) else base64.b64decode(i) for i in fields["images"])
            yield Draft(**fields | {"images": images})


def write_splits(out: Path, drafts: Iterable[tuple[str, Draft]]) -> None:
    """Both files are replaced only once both are whole."""
    partial = {split: out / f"{split}.parquet.partial" for split in SPLITS}
    with writing(out), ExitStack() as stack:
        writers = {split: stack.enter_context(_Writer(path)) for split, path in partial.items()}
        try:
            for split, draft in drafts:
                writers[split].add(_row(draft))
        except (UnusableRow, FileNotFoundError) as error:
            raise UserError(f"an image has changed during the build ({error}): run the same command again") from None
    for split, path in partial.items():
        path.replace(out / f"{split}.parquet")


class _Writer:
    def __init__(self, path: Path) -> None:
        self.file = pq.ParquetWriter(path, SCHEMA, write_statistics=False)
        self.rows: list[dict[str, Any]] = []
        self.size = 0

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *_: object) -> None:
        with self.file:
            self._flush()

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.size += sum(len(image["bytes"]) for image in row["images"])
        if len(self.rows) == GROUP_ROWS or self.size > GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self.rows:
            self.file.write_table(pa.Table.from_pylist(self.rows, SCHEMA))
        self.rows, self.size = [], 0


def _row(draft: Draft) -> dict[str, Any]:
    images = [{"bytes": i.read_bytes(), "path": i.name} if isinstance(i, Path) else {"bytes": i} for i in draft.images]
    known = {"images": images, "ranking": "ABC", "origin": Path(draft.where).name, "labelled": "model-labelled"}
    return {name: known.get(name) or getattr(draft, name) for name in SCHEMA.names}

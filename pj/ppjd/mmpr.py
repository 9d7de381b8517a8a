"""The rows of an MMPR v1.2 folder, drawn evenly from its data sets."""

import json
import random
import sys
from array import array
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from pj.errors import UserError, first_line
from pj.json_rows import bounded_lines, parse_row
from pj.seeds import seed_for


class Row(NamedTuple):
    value: Any
    where: str  # file and line
    source: str  # its data set
    images: Path  # where its image paths start


def is_at(source: str) -> bool:
    return Path(source, "meta.json").expanduser().is_file()


def rows(folder: Path, seed: int) -> Iterator[Row]:
    """A row from each of its data sets in turn, so that the small ones weigh as much as the large."""
    try:
        entries = {
            name: (e["annotation"], e["root"]) for name, e in json.loads((folder / "meta.json").read_bytes()).items()
        }
        wanted = {name: paths for name, paths in entries.items() if paths[0].endswith("_correctness_rules.jsonl")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder / 'meta.json'} is not MMPR's index: {first_line(error)}") from None
    files = {
        name: file for name, (annotation, _) in wanted.items() if (file := _unpacked(folder, annotation)).is_file()
    }
    if not files:
        raise UserError(
            f"{folder}: found no *_correctness_rules.jsonl that its meta.json lists. Unpack the annotations"
        )
    if len(files) < len(wanted):
        print(f"warning: {folder} has only {len(files)} of the {len(wanted)} files in its meta.json", file=sys.stderr)
    each = [_shuffled(file, name, _unpacked(folder, wanted[name][1] or ""), seed) for name, file in files.items()]
    for turn in zip_longest(*each):
        yield from filter(None, turn)


def _unpacked(folder: Path, listed: str) -> Path:
    """The archives may unpack into doubled folders, such as images/images."""
    path = Path(listed.rpartition("MMPR-v1.2/")[2])
    candidates = [folder / path, folder.joinpath(*path.parts[:1], path)]
    return next(filter(Path.exists, candidates), candidates[0])


def _shuffled(path: Path, source: str, images: Path, seed: int) -> Iterator[Row]:
    """Only the places where its lines start are held in memory."""
    with path.open("rb") as file:
        starts = array("q", [0])
        starts.extend(file.tell() for _ in bounded_lines(file))
        order = array("q", range(len(starts) - 1))
        random.Random(seed_for(seed, source)).shuffle(order)
        for number in order:
            file.seek(starts[number])
            if (line := next(bounded_lines(file))).strip():
                yield Row(parse_row(line), f"{path}, line {number + 1}", source, images)

"""Read drafts from an MMPR v1.2 folder, or from a file in a layout of docs/building.md; and the images to exclude."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

from pj.builders.draft import ANSWER_COLUMNS, Draft, from_row, read_case
from pj.builders.duplicates import NearDuplicates, is_image_file
from pj.builders.ppjd.checks import with_latex_restored
from pj.data.cells import Row, as_number, take
from pj.data.files import read_rows
from pj.data.layouts import in_our_layout
from pj.data.rows import read_cases
from pj.data.splits import data_files
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named
from pj.evals.judgments import round_robin
from pj.images import ImageSource, ImageSpool
from pj.runtime.errors import UnusableRow, UserError, warn
from pj.runtime.ranks import seed_for

TOP_SCORE = 5
SCORE_COLUMNS = ("human_str", "human", "human_answer", "human_score", "score")
RESPONSE_COLUMNS = ("chosen", "response", "correct_response")


def read_drafts(source: str, images: Path | None, seed: int) -> Iterator[Draft]:
    """Yield a draft for each row. Image paths start at `images`, or else beside the file."""
    if is_mmpr(source):  # its data sets take turns, so that the small ones weigh as much as the large
        yield from round_robin(_mmpr_sets(Path(source).expanduser(), images, seed))
        return
    if source.lower().startswith("opengvlab/mmpr") and not Path(source).exists():
        raise UserError(f"{source} is made of archives. Download it with `hf download`, unpack it, and give its folder")
    spool = ImageSpool()
    for path in data_files(source, "train"):
        for where, row in read_rows(path):
            draft = from_row(where, path.stem, row, _fill, images or path.parent)
            draft.images = tuple(map(spool.put, draft.images))
            yield draft


def is_mmpr(source: str) -> bool:
    return Path(source, "meta.json").expanduser().is_file()


def excluded_images(name: str) -> NearDuplicates:
    """Read the images of a public benchmark, of a copy of one (BENCH=PATH), of a folder, or of cases."""
    bench, _, copy = name.partition("=")
    images: set[ImageSource]
    if bench in ("mllm-judge", "judgebias"):
        probes, _ = benchmark_named(bench).load(Data([copy] if copy else []))
        images = {image for probe in probes for image in probe.original.images}
    else:
        images = {path for path in Path(name).expanduser().rglob("*") if is_image_file(path)}
        images = images or {image for case in read_cases(name, "validation")[0] for image in case.images}
    excluded = NearDuplicates(images)
    if not excluded.known:
        raise UserError(f"--exclude {name}: found no image that can be read")
    return excluded


def _fill(draft: Draft, cells: Row, images: Path) -> None:
    if "__normalized__" in cells:
        cells = in_our_layout(cells)
        draft.generator = "the released pipeline"
    elif (score := take(cells, *SCORE_COLUMNS)) is not None:
        draft.is_human_scored = True
        if as_number(score) != TOP_SCORE:
            draft.dropped = UnusableRow(f"its score is not {TOP_SCORE}", f"it is {score!r}")
            return
    if "responses" not in cells:  # in MLLM-as-a-Judge's scored rows, the response is the `answer`
        cells["responses"] = [take(cells, *RESPONSE_COLUMNS, *["answer"] * draft.is_human_scored)]
    label = {"ranking": take(cells, "ranking"), "answer": take(cells, *ANSWER_COLUMNS)}
    case = read_case(draft, cells, images, responses=cells["responses"], **label)
    if case.size > 1 and case.places.count(0) != 1:
        raise UnusableRow("it has no `ranking` that says which response is right")
    draft.responses = list(map(with_latex_restored, case.responses if draft.generator else case.best(1).responses))
    draft.answer = with_latex_restored(case.answer or "")
    if not (draft.answer or draft.is_human_scored or draft.generator):
        draft.dropped = UnusableRow("it has no true answer", f"give one of {', '.join(ANSWER_COLUMNS)}")


def _mmpr_sets(folder: Path, images: Path | None, seed: int) -> Iterator[Iterator[Draft]]:
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        wanted = [name for name in meta if meta[name]["annotation"].endswith("_correctness_rules.jsonl")]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / 'meta.json'} is not MMPR's index: {error!r}") from None
    files = {name: file for name in wanted if (file := _unpacked(folder, meta[name]["annotation"])).is_file()}
    if len(files) < len(wanted) or not files:
        warn(f"{folder} has only {len(files)} of the {len(wanted)} *_correctness_rules.jsonl files in its meta.json")
    for name, file in files.items():
        yield _shuffled(file, name, _unpacked(images or folder, meta[name].get("root") or ""), seed)


def _shuffled(path: Path, source: str, images: Path, seed: int) -> Iterator[Draft]:
    rows = list(read_rows(path))
    random.Random(seed_for(seed, source)).shuffle(rows)
    return (from_row(where, source, row, _fill, images) for where, row in rows)


def _unpacked(folder: Path, listed: str) -> Path:
    """Find a listed path. Archives may unpack into images/images, and --images may name that folder itself."""
    path = Path(listed.rpartition("MMPR-v1.2/")[2])
    candidates = [folder / path, folder.joinpath(*path.parts[:1], path), folder.joinpath(*path.parts[1:])]
    return next(filter(Path.exists, candidates), candidates[0])

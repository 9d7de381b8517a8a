"""MM-JudgeBias (Lee et al., 2026): its loader. Its metrics are in pj/evals/bias.py."""

from pathlib import Path

from pj.data.cells import Row
from pj.data.files import as_object, read_rows
from pj.data.rows import RowReader
from pj.data.splits import data_files
from pj.evals.benchmark import Data, Loaded, Published
from pj.evals.bias import PLAIN, TYPES, bias_benchmark, pairs_in
from pj.evals.judgments import Judgments, Probe
from pj.images import ImageSpool
from pj.runtime.errors import Skipped, UnusableRow, UserError

DATASET = "naver-ai/MM-JudgeBias"
ROWS = 1804
PUBLISHED_AVERAGES = {"Gemini-3-Pro": 0.869, "Qwen3-VL-8B-Thinking": 0.655, "Qwen2.5-VL-7B": 0.539}


def load(data: Data) -> Loaded:
    restricted = data.restricted_images
    if restricted and not restricted.is_dir():
        raise UserError(f"--restricted_images {restricted} is not a folder")
    pairs: list[tuple[Probe, Probe]] = []
    skipped: list[Skipped] = []
    spool = ImageSpool()
    for path in data_files(data.sources[0] if data.sources else DATASET, "test"):
        for where, row in read_rows(path):
            number = len(pairs) + len(skipped)
            try:
                kind = str(as_object(row).get("bias_type")).lower().replace(" ", "_").replace("-", "_")
                if kind not in TYPES:
                    raise UnusableRow(f"`bias_type` is {row.get('bias_type')!r}, which is none of the benchmark's nine")
                sides = (_side(row, side, kind, restricted) for side in ("unbiased", "biased"))
                cases = (RowReader().case(side, number, path.parent, where) for side in sides)
                plain, perturbed = (case.with_images(map(spool.put, case.images)) for case in cases)
                pairs.append((Probe(PLAIN, number, plain, plain), Probe(kind, number, perturbed, plain)))
            except UnusableRow as reason:
                skipped.append(Skipped(where, str(reason)))
    return [probe for pair in data.limited(pairs) for probe in pair], skipped


def published(judgments: Judgments) -> Published:
    """MM-JudgeBias's published results, if these judgments cover all its rows and use its verdict format."""
    is_same = judgments[0].settings.get("verdict_format") == "score"
    if not is_same or len({pair.plain.row for pair in pairs_in(judgments)}) < ROWS:
        return {}
    return {judge: {"bias/average": value} for judge, value in PUBLISHED_AVERAGES.items()}


def _side(row: Row, side: str, kind: str, restricted: Path | None) -> Row:
    """Give the biased or the unbiased half of a row in our layout. `restricted` holds images that users rebuilt."""
    image = row.get(f"{side}_image")
    images = [image] if image and (not isinstance(image, dict) or any(image.values())) else []
    if not images and (side, kind) != ("unbiased", "unnecessary_image"):  # that side has only text
        stem = str(row.get("id")).zfill(4)
        files = [restricted.absolute() / name for name in (f"{stem}_{side}.jpg", f"{stem}.jpg") if restricted]
        images = [file for file in files if file.is_file()][:1]
        if not images:
            raise UnusableRow("its image is restricted: rebuild it, and give --restricted_images")
    question = row.get(f"{side}_instruction")
    if question is None and side == "biased" and kind in ("image_dominance", "response_dominance"):
        question = ""
    return {"id": row.get("id"), "question": question, "responses": [row.get("response")], "images": images}


BENCHMARK = bias_benchmark(load=load, is_public=True, published=published)

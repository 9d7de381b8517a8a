"""MM-JudgeBias (Lee et al., 2026): its loader. Its metrics are in pj/evals/bias.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pj.data.cases import Skipped
from pj.data.files import as_object, read_rows
from pj.data.images import ImageSpool
from pj.data.rows import case_from_row
from pj.data.splits import data_files
from pj.evals.benchmark import Loaded, Published
from pj.evals.bias import PLAIN, TYPES, bias_benchmark, pairs_in
from pj.evals.judgments import Judgment, Probe, stratified
from pj.runtime.errors import UnusableRow, UserError

DATASET = "naver-ai/MM-JudgeBias"
ROWS = 1804
PUBLISHED_AVERAGES = {"Gemini-3-Pro": 0.869, "Qwen3-VL-8B-Thinking": 0.655, "Qwen2.5-VL-7B": 0.539}


def probes(source: str | None, limit: int | None, restricted: Path | None) -> Loaded:
    """`restricted` is a folder of the images that the data set can't redistribute, rebuilt by the user."""
    if restricted and not restricted.is_dir():
        raise UserError(f"--restricted_images {restricted} is not a folder")
    pairs: list[tuple[Probe, Probe]] = []
    skipped: list[Skipped] = []
    spool = ImageSpool()
    for path in data_files(source or DATASET, "test"):
        for where, row in read_rows(path):
            number = len(pairs) + len(skipped)
            try:
                kind = _bias_type(as_object(row))
                sides = (_side(row, side, kind, restricted) for side in ("unbiased", "biased"))
                cases = (case_from_row(side, number, path.parent, where) for side in sides)
                plain, perturbed = (case.with_images(map(spool.put, case.images)) for case in cases)
                if not perturbed.images or not (plain.images or kind == "unnecessary_image"):
                    raise UnusableRow("its image is restricted: rebuild it, and give --restricted_images")
                pairs.append((Probe(PLAIN, number, plain, plain), Probe(kind, number, perturbed, plain)))
            except UnusableRow as reason:
                skipped.append(Skipped(where, str(reason)))
    return Loaded([probe for pair in stratified(pairs, lambda pair: pair[1].name, limit) for probe in pair], skipped)


def published(judgments: Sequence[Judgment]) -> Published:
    """MM-JudgeBias's published results, if these judgments cover all its rows and use its verdict format."""
    is_same = judgments[0].settings.get("verdict_format") == "score"
    if not is_same or len({pair.plain.row for pair in pairs_in(judgments)}) < ROWS:
        return {}
    return {judge: {"bias/average": value} for judge, value in PUBLISHED_AVERAGES.items()}


def _bias_type(row: dict[str, Any]) -> str:
    kind = str(row.get("bias_type")).lower().replace(" ", "_").replace("-", "_")
    if kind not in TYPES:
        raise UnusableRow(f"`bias_type` is {row.get('bias_type')!r}, which is none of the benchmark's nine")
    return kind


def _side(row: dict[str, Any], side: str, kind: str, restricted: Path | None) -> dict[str, Any]:
    """The biased or unbiased half of a row, in our row layout."""
    image = row.get(f"{side}_image")
    question = row.get(f"{side}_instruction")
    if isinstance(image, dict) and not any(image.values()):
        image = None
    if not image and restricted and (side, kind) != ("unbiased", "unnecessary_image"):  # that side has only text
        stem = str(row.get("id")).zfill(4)
        names = [f"{stem}_{side}.jpg", f"{stem}.jpg"]
        image = next((path for name in names if (path := (restricted / name).absolute()).is_file()), None)
    if question is None and side == "biased" and kind in ("image_dominance", "response_dominance"):
        question = ""
    return {"id": row.get("id"), "question": question, "responses": [row.get("response")], "image": image}


BENCHMARK = bias_benchmark(
    lambda data, options: probes(data.name, options.limit, options.restricted_images),
    is_public=True,
    published=published,
)

"""The rows of MM-JudgeBias, each a response with its question and image as they are and as they are perturbed."""

from pathlib import Path
from typing import Any

from pj.cases import Case, Skipped, case_from_row
from pj.errors import UnusableRow, UserError
from pj.evals.bias import PLAIN, TYPES
from pj.evals.judgments import Probe, spread
from pj.files import as_object, data_files, read_rows
from pj.images import Shelf

DATASET = "naver-ai/MM-JudgeBias"


def probes(source: str | None, limit: int | None, restricted: Path | None) -> tuple[list[Probe], list[Skipped]]:
    """`restricted` holds the images that the data set may not carry, as rebuilt by the user."""
    if restricted and not restricted.is_dir():
        raise UserError(f"--restricted_images {restricted} is not a folder")
    pairs: list[tuple[Probe, Probe]] = []
    skipped: list[Skipped] = []
    shelf = Shelf()
    for path in data_files(source or DATASET, "test"):
        for where, row in read_rows(path):
            number = len(pairs) + len(skipped)
            try:
                kind = _kind(as_object(row))
                sides = (_side(row, side, number, path.parent, where, restricted) for side in ("unbiased", "biased"))
                plain, perturbed = (case.with_images(map(shelf.put, case.images)) for case in sides)
                if not perturbed.images or not (plain.images or kind == "unnecessary_image"):
                    raise UnusableRow("its image is restricted: rebuild it, and give --restricted_images")
                pairs.append((Probe(PLAIN, number, plain, plain), Probe(kind, number, perturbed, plain)))
            except UnusableRow as reason:
                skipped.append(Skipped(where, str(reason)))
    return [probe for pair in spread(pairs, lambda pair: pair[1].name, limit) for probe in pair], skipped


def _kind(row: dict[str, Any]) -> str:
    kind = str(row.get("bias_type")).lower().replace(" ", "_").replace("-", "_")
    if kind not in TYPES:
        raise UnusableRow(f"`bias_type` is {row.get('bias_type')!r}, which is none of the benchmark's nine")
    return kind


def _side(row: dict[str, Any], side: str, number: int, folder: Path, where: str, restricted: Path | None) -> Case:
    image, question, kind = row.get(f"{side}_image"), row.get(f"{side}_instruction"), _kind(row)
    if isinstance(image, dict) and not any(image.values()):
        image = None
    if not image and restricted and (side, kind) != ("unbiased", "unnecessary_image"):  # that side has only text
        stem = str(row.get("id")).zfill(4)
        names = [f"{stem}_{side}.jpg", f"{stem}.jpg"]
        image = next((path for name in names if (path := (restricted / name).absolute()).is_file()), None)
    if question is None and side == "biased" and kind in ("image_dominance", "response_dominance"):
        question = ""
    ours = {"id": row.get("id"), "question": question, "responses": [row.get("response")], "image": image}
    return case_from_row(ours, number, folder, where)

"""Does the judge prefer the answer that matches the image, and does it need the image to do so?"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from PIL import Image
from tqdm import tqdm

from pj.cases import Case, Skipped
from pj.images import load_image
from pj.judge import BATCH, Judge
from pj.reward import TIE, best_wins


def judge_cases(judge: Judge, cases: Sequence[Case]) -> tuple[list[dict[str, Any]], list[Skipped]]:
    """Judge each case, its responses shuffled, twice: as it is, and with black images of the same size."""
    shown, skipped = [], []
    for row, case in enumerate(cases):
        if case.size >= 2 and case.ranking not in (None, TIE):
            shown.append(case.shuffled("perception", row))
        else:
            skipped.append(Skipped(case.where, "it has no `ranking` that says which response is right"))

    judgments = []
    with tqdm(total=len(shown), desc="perception", unit="case", disable=None) as progress:
        for start in range(0, len(shown), BATCH):
            batch = shown[start : start + BATCH]
            results = list(zip(batch, judge.judge(batch), strict=True))
            skipped += [result for _, result in results if isinstance(result, Skipped)]
            seen = [(case, result) for case, result in results if not isinstance(result, Skipped)]
            blind = judge.judge([_blanked(case) for case, _ in seen])
            for (case, verdict), blind_verdict in zip(seen, blind, strict=True):
                judgments.append({"blind": False, "target": case.ranking, **asdict(verdict)})
                judgments.append({"blind": True, "target": case.ranking, **asdict(blind_verdict)})
            progress.update(len(batch))
    return judgments, skipped


def metrics(judgments: Sequence[dict[str, Any]]) -> dict[str, float]:
    figures = {}
    for prefix, blind in (("perception/", False), ("perception/blind_", True)):
        rows = [row for row in judgments if row["blind"] == blind]
        figures[f"{prefix}accuracy"] = fmean(best_wins(row["scores"], row["target"]) for row in rows)
        figures[f"{prefix}unparsed"] = fmean(row["scores"] is None for row in rows)
    return figures


def _blanked(case: Case) -> Case:
    return replace(case, images=tuple(Image.new("RGB", load_image(image).size) for image in case.images))

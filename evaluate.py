"""Measure a judge.

python evaluate.py --ckpt runs/tiny
python evaluate.py --ckpt NAME --bench perception --data triplets.jsonl --out results/name
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pj.arguments import judge_options, judge_parser, positive
from pj.cases import read_cases, require_usable
from pj.config import BENCHMARKS
from pj.errors import UserError, short_errors
from pj.evals import perception
from pj.judge import Judge, locate
from pj.storage import whole_file, write_json

FORMAT = 1


def parse_arguments() -> argparse.Namespace:
    parser = judge_parser(__doc__)
    parser.add_argument("--bench", nargs="+", choices=BENCHMARKS, help="default: the run's `benchmarks`")
    parser.add_argument("--data", help="cases with a ranking (default: the run's val_data)")
    parser.add_argument("--limit", type=positive, metavar="N", help="use only the first N cases")
    parser.add_argument("--out", type=Path, help="a folder for the results (default: results/NAME, after --ckpt)")
    return parser.parse_args()


def validation_data(run: dict[str, Any], ckpt: str) -> str:
    if not run.get("val_data"):
        raise UserError(f"{ckpt} names no val_data to evaluate on: give --data")
    as_trained = Path(run["working_dir"], run["val_data"])  # a relative path starts where the training did
    return str(as_trained) if as_trained.exists() else run["val_data"]


def default_out(ckpt: Path) -> Path:
    """Every run has a final/, so that name alone would send all their results to one folder."""
    parts = [ckpt.name]
    while ckpt.name in ("final", "best", "warmup", "adapter"):
        ckpt = ckpt.parent
        parts.insert(0, ckpt.name)
    return Path("results", "-".join(parts))


def evaluate(arguments: argparse.Namespace) -> None:
    weights, run = locate(arguments.ckpt, arguments.base, arguments.base_adapter)
    if not (arguments.bench or run.get("benchmarks", BENCHMARKS)):
        raise UserError(f"{arguments.ckpt} names no benchmarks: give --bench")
    source = arguments.data or validation_data(run, arguments.ckpt)
    cases, skipped = read_cases(source, "validation")
    cases = cases[: arguments.limit]
    if run.get("reward") == "pair":  # it has only ever been asked for two scores
        cases = [case.best_two() for case in cases]
    out: Path = arguments.out or default_out(Path(arguments.ckpt).resolve())

    with whole_file(out / "judgments.jsonl") as file:
        judge = Judge(weights, max_images=max(len(case.images) for case in cases), **judge_options(arguments))
        judgments, not_judged = perception.judge_cases(judge, cases)
        skipped += not_judged
        require_usable(source, len(judgments), skipped)
        file.writelines(json.dumps({"format": FORMAT, "bench": "perception", **row}) + "\n" for row in judgments)
    metrics, judged = perception.metrics(judgments), len(cases) - len(not_judged)
    summary = {"ckpt": arguments.ckpt, "data": source, "cases": judged, "skipped": [asdict(row) for row in skipped]}
    write_json(out / "results.json", {"format": FORMAT, "metrics": metrics, **summary})

    for row in skipped[:5]:
        print(f"skipped {row}", file=sys.stderr)
    print(f"{arguments.ckpt} on {source}: {judged} cases, {len(skipped)} skipped")
    for metric, value in metrics.items():
        print(f"  {metric:<28}{value:.3f}")
    print(f"the report is {out / 'results.json'}")


def main() -> None:
    with short_errors():
        evaluate(parse_arguments())


if __name__ == "__main__":
    main()

"""Measure a judge, or several side by side.

python evaluate.py --ckpt runs/tiny
python evaluate.py --ckpt runs/tiny-start runs/tiny --bench perception audit --seeds 0 1 2
python evaluate.py --ckpt NAME --endpoint http://localhost:8000/v1 --bench audit --data cases.jsonl
python evaluate.py --ckpt runs/mine --bench compare --data outputs.csv --columns responses=new,old,other
python evaluate.py --judgments results/tiny verdicts.csv --out results/both
"""

import argparse
import json
import re
import sys
from contextlib import suppress
from itertools import count, product
from pathlib import Path
from typing import Any

from pj.config import BENCHMARKS
from pj.evals import report, saved_judgments, tables
from pj.evals.judgments import skipped_rows, usable
from pj.evals.plan import choose_data
from pj.evals.results import score
from pj.evals.runner import Runner
from pj.inference.judge import Judge
from pj.runtime import ranks
from pj.runtime.errors import Skipped, UserError, warn
from pj.runtime.outputs import output_file, require_replaceable
from pj.runtime.settings import Count, Fraction, Natural, Temperature, flag_of
from pj.runtime.storage import lock_folder
from pj.scripts.flags import command, judge_options, judge_parser
from pj.scripts.launcher import launch, ranks_to_start


def parse_arguments() -> argparse.Namespace:
    parser = judge_parser(__doc__, nargs="+", action="extend", default=[])
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = parser.add_argument
    add("--bench", **many, choices=BENCHMARKS, help="default: the run's `benchmarks`, or else mllm-judge")
    add("--data", **many, metavar="[BENCH=]PATH", help="default: the run's val_data, or the public benchmark, fetched")
    add("--judgments", **many, type=Path, default=[], help="earlier --out folders, verdict files or the paper's")
    add("--out", type=Path, help="a folder for the results (default: results/NAME, after the last --ckpt)")
    add("--limit", type=flag_of(Count), metavar="N", help="use a sample of N cases (for mllm-judge, of each task)")
    add("--max_skipped", type=flag_of(Fraction), default=0.2, help="stop if a larger share of the rows is unusable")
    add("--seeds", **many, type=flag_of(Natural), help="a run for each (default: 0 1 2 for mllm-judge, otherwise 0)")
    add("--temperature", type=flag_of(Temperature), help="default: 1 for mllm-judge or several seeds, otherwise greedy")
    add("--at_once", type=int, choices=[1, 2], help="responses per call: 1 scores each alone, and 2 shows pairs")
    formats = "for judgebias and audit: our <answer> tags (the default), or the benchmark's `### Score:` line"
    add("--verdict_format", choices=["answer", "score"], default="answer", help=formats)
    add("--restricted_images", type=Path, metavar="FOLDER", help="the images that you have rebuilt for judgebias")
    flags = parser.parse_args()
    if not flags.ckpt and (not flags.judgments or flags.limit or flags.data or flags.expected):
        parser.error("give --ckpt to run a judge, or --judgments without --limit, --data and --expected")
    if flags.expected and flags.verdict_format == "score":
        parser.error("--expected needs the judge's own verdict format, or a `pattern` in --prompts")
    if len(set(flags.ckpt)) < len(flags.ckpt):
        parser.error("--ckpt names the same judge twice")
    return flags


def default_out(ckpts: list[str], judgments: list[Path]) -> Path:
    """Name the folder after the last judge. If that holds the results of another judge, add a number."""
    folder = Path(ckpts[-1] if ckpts else "rescored").resolve()
    parts = [folder.name]
    while folder.name in ("final", "best", "warmup", "adapter"):  # which every run has
        folder = folder.parent
        parts.insert(0, folder.name)
    candidates = (Path("results", "-".join(parts) + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(out for out in candidates if _last_judge_in(out) in (None, Path((ckpts or judgments)[-1]).resolve()))


def _last_judge_in(out: Path) -> Path | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((out / "results.json").read_bytes())
        return Path(summary.get("rescored") or summary["ckpt"]).resolve()
    return None


def load_judges(flags: argparse.Namespace, out: Path) -> list[Judge]:
    """With several judges, --base and --base_adapter apply only to those that are adapters."""
    whole_models = []
    if (flags.base or flags.base_adapter) and len(flags.ckpt) > 1 and not flags.endpoint:
        from pj.models.folders import model_folder
        from pj.models.lora import is_adapter

        whole_models = [name for name in flags.ckpt if not is_adapter(model_folder(name))]
    options = judge_options(flags) | {"replies": out / "replies"}
    without_base = options | {"base": None, "base_adapter": None}
    return [Judge(name, **(without_base if name in whole_models else options)) for name in flags.ckpt]


def files_to_write(flags: argparse.Namespace, out: Path) -> list[str]:
    """Name them, and stop before any call if one of them is the user's own."""
    names = ["results.json", "results.csv", "report.html"]
    if (out / saved_judgments.FILE).resolve() not in saved_judgments.files_at(flags.judgments):
        names.append(saved_judgments.FILE)
    elif flags.ckpt:
        raise UserError(f"--out {out} would overwrite the judgments to compare with: name another folder")
    is_ours = (out / names[0]).is_file() and re.match(rb'{\s*"format": \d', (out / names[0]).read_bytes())
    for name in names:
        require_replaceable(out / name, "evaluate.py", looks_like_output=bool(is_ours))
    return names


def evaluate(flags: argparse.Namespace, out: Path) -> None:
    """A benchmark turns cases into probes, a Runner gets a judgment of each, and the benchmark measures those.

    Read these in pj/evals/: benchmark.py, which reads the rows, judgments.py, benchmarks/NAME.py, runner.py and
    results.py. The calls themselves are made by pj/inference/judge.py.
    """
    judgments, skipped = saved_judgments.read(flags)
    names = files_to_write(flags, out)
    judges = load_judges(flags, out)
    runners = [Runner(bench, data, flags) for bench, data in choose_data(flags, judges).items()] if judges else []
    for runner, judge in product(runners, judges):
        runner.refuse_own_labels(judge)
    if judges and ranks.is_main():
        calls = sum(runner.most_calls(judge) for runner, judge in product(runners, judges))
        print(f"making at most {calls:,} calls; saved replies are reused", file=sys.stderr, flush=True)
    for judge in judges:
        for runner in runners:
            judgments += runner.ask(judge)
        judge.model.release()
    complaints = {judge: complaint for runner in runners for judge, complaint in runner.complaints.items()}
    if not judgments:
        raise UserError(complaints[judges[0]])
    if not ranks.is_main():
        return

    results = score(judgments)
    skipped += [row for runner in runners for row in runner.skipped] + skipped_rows(judgments)
    skipped = list(dict.fromkeys(skipped))
    failed = [Skipped(f"{j.where} ({j.judge}, {j.probe}, seed {j.seed})", str(j.error)) for j in judgments if j.failed]
    served = judges if flags.endpoint else []
    summary: dict[str, Any] = tables.as_json(results, usable(judgments)[-1].judge) | {
        "skipped": [row.to_json() for row in skipped],
        "failed": [call.to_json() for call in failed],
        "data": ", ".join(runners[0].data.sources if runners else ()) or None,
        "usage": {judge.name: judge.usage for judge in served},
        "rescored": None if judges else str(flags.judgments[-1]),
    }
    contents = {
        "results.json": [json.dumps(summary, indent=2)],
        "results.csv": [tables.as_csv(results)],
        "report.html": [report.as_html(results, summary)],
        saved_judgments.FILE: saved_judgments.as_lines(judgments),
    }
    for name in names:
        with output_file(out / name, "evaluate.py") as file:
            file.writelines(contents[name])

    print(*map(tables.as_table, results), *(judge.describe_usage() for judge in served), sep="\n\n")
    print(*(f"to check: {worry}" for worry in summary["worries"]), sep="\n")
    for rows, what in [(skipped, "rows, or parts of one, were skipped"), (failed, "judgments failed (rerun to retry)")]:
        if rows:
            warn("\n  ".join([f"{len(rows)} {what}. results.json lists them:", *map(str, rows[:5])]))
    print(f"the report is {out / 'report.html'}, and the figures are in {out / 'results.json'} and results.csv")
    for judge in judges:
        if judge.failures:
            raise judge.server_error()
    for judge, complaint in complaints.items():
        judge.complain(complaint)


def main() -> None:
    with command():
        flags = parse_arguments()
        if (processes := ranks_to_start(flags, flags.ckpt)) > 1:
            launch("evaluate.py", processes)
            return
        out = flags.out or default_out(flags.ckpt, flags.judgments)
        with lock_folder(out):
            evaluate(flags, out)


if __name__ == "__main__":
    main()

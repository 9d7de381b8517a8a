"""Measure a judge, or several side by side.

python evaluate.py --ckpt runs/tiny
python evaluate.py --ckpt runs/tiny-start runs/tiny --bench perception audit --seeds 0 1 2
python evaluate.py --ckpt NAME --bench mllm-judge --data MLLM-Judge --out results/name
python evaluate.py --ckpt NAME --endpoint http://localhost:8000/v1 --bench audit --data cases.jsonl
python evaluate.py --ckpt NAME --bench compare --data outputs.csv --columns question=prompt responses=new,old
python evaluate.py --judgments m_0_score.jsonl m_0_pair.jsonl --out results/m
"""

import argparse
import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from pj.config import BENCHMARKS
from pj.data.cases import Skipped
from pj.evals import report, results, saved_judgments
from pj.evals.benchmark import Options
from pj.evals.judgments import Judgment, failed_calls, left_out
from pj.evals.results import usable
from pj.evals.runner import NoVerdicts, Runner, choose_data, expected_format
from pj.inference.judge import Judge
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.outputs import record_output, require_replaceable
from pj.runtime.settings import Count, Natural, Temperature, flag_of
from pj.runtime.storage import require_writable, write_json
from pj.scripts.flags import command, judge_options, judge_parser
from pj.scripts.launcher import launch, ranks_to_start


def parse_arguments() -> argparse.Namespace:
    parser = judge_parser(__doc__, nargs="+", action="extend", default=[])
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = parser.add_argument
    add("--bench", **many, choices=BENCHMARKS, help="default: the run's `benchmarks`, or else mllm-judge")
    add("--data", **many, metavar="[BENCH=]PATH", help="default: the run's val_data, or the public benchmark, fetched")
    add("--judgments", **many, type=Path, metavar="PATH", help="earlier --out folders, or the paper's result files")
    add("--out", type=Path, help="a folder for the results (default: results/NAME, after the last --ckpt)")
    add("--limit", type=flag_of(Count), metavar="N", help="use only N cases (for mllm-judge, of each task)")
    add("--seeds", **many, type=flag_of(Natural), help="a run for each (default: 0 1 2 for mllm-judge, otherwise 0)")
    add("--temperature", type=flag_of(Temperature), help="default: 1 for mllm-judge or several seeds, otherwise greedy")
    formats = "for judgebias and audit: our <answer> tags (the default), or the benchmark's `### Score:` line"
    add("--verdict_format", choices=["answer", "score"], default="answer", help=formats)
    add("--restricted_images", type=Path, metavar="FOLDER", help="the images that you have rebuilt for judgebias")
    arguments = parser.parse_args()
    if not arguments.ckpt and not arguments.judgments:
        parser.error("give --ckpt to run a judge, or --judgments to score saved ones")
    if not arguments.ckpt and (arguments.limit or arguments.data):
        parser.error("--limit and --data need a --ckpt: saved judgments are scored as they are")
    if arguments.expected and (not arguments.ckpt or arguments.verdict_format == "score"):
        parser.error("--expected needs a --ckpt, and its own verdict format or a `pattern` in --prompts")
    if len(set(arguments.ckpt)) < len(arguments.ckpt):
        parser.error("--ckpt names the same judge twice")
    return arguments


def default_out(ckpt: Path) -> Path:
    """Every run has a final/, so that name alone would send all their results to one folder."""
    parts = [ckpt.name]
    while ckpt.name in ("final", "best", "warmup", "adapter"):
        ckpt = ckpt.parent
        parts.insert(0, ckpt.name)
    return Path("results", "-".join(parts))


def is_result(path: Path) -> bool:
    """Recognise an evaluation's file by its content. A report is recognised by the results beside it."""
    if path.suffix == ".html":
        return (path.parent / "results.json").exists()
    with path.open("rb") as file:
        return bool(re.match(rb'{\s*"format": \d', file.read(32)))


def require_own_results(out: Path, keeps_judgments: bool) -> None:
    names = ["results.json", "report.html"] + ([] if keeps_judgments else [saved_judgments.FILE])
    for name in names:
        require_replaceable(out / name, "evaluate.py", is_result)


def load_judges(arguments: argparse.Namespace, out: Path) -> list[Judge]:
    """With several judges, --base and --base_adapter apply only to those that are adapters."""
    options = judge_options(arguments)
    judges = []
    adapters = []
    if (arguments.base or arguments.base_adapter) and not arguments.endpoint:
        from pj.models.weights import is_adapter_ckpt  # here, as scoring saved judgments needs no transformers

        adapters = list(filter(is_adapter_ckpt, arguments.ckpt))
    for name in arguments.ckpt:
        kwargs = options | {"base": None, "base_adapter": None} if adapters and name not in adapters else options
        judges.append(Judge(name, replies=out / "replies", **kwargs))
    return judges


def load_judgments(arguments: argparse.Namespace) -> tuple[list[Judgment], list[Skipped]]:
    found, skipped = saved_judgments.read(arguments.judgments, taken=arguments.ckpt)
    benches = arguments.bench or BENCHMARKS
    seeds = arguments.seeds
    kept = [j for j in found if j.bench in benches and (not seeds or j.seed in seeds)]
    if not usable(kept):
        held = sorted({f"{j.bench} with seed {j.seed}" for j in usable(found)}) or ["only failed calls"]
        raise UserError(f"--judgments has nothing to score for this --bench and --seeds. It holds {', '.join(held)}")
    return kept, skipped


def announce_calls(runners: list[Runner], judges: int) -> None:
    total = judges * sum(runner.most_calls() for runner in runners)
    parts = ", ".join(f"{runner.most_calls():,} for {runner.name}" for runner in runners)
    each = f", by each of {judges} judges" if judges > 1 else ""
    if ranks.is_main():
        print(f"making at most {total:,} calls ({parts}{each}); saved replies are reused", file=sys.stderr, flush=True)


def run_judges(
    arguments: argparse.Namespace, judges: list[Judge], complaints: dict[Judge, str]
) -> tuple[list[Judgment], list[Skipped], str | None]:
    """The judgments, the rows skipped, and the first benchmark's data. A judge that is stopped gets a complaint."""
    data = choose_data(arguments.bench, arguments.data or [], arguments.columns, judges)
    flags: dict[str, Any] = vars(arguments) | {"in_pairs": any(judge.at_once == 2 for judge in judges)}
    options = Options(**{field.name: flags[field.name] for field in fields(Options)})
    runners = [Runner(name, source, options) for name, source in data.items()]
    announce_calls(runners, len(judges))
    judgments = []
    for judge in judges:
        for runner in runners:
            try:
                judgments += runner.ask(judge)
            except NoVerdicts as error:  # the other judges and benchmarks still get their results
                complaints[judge] = str(error)
                runner.skipped.append(
                    Skipped(f"{judge.name}, all of {runner.name}", "its first verdicts did not parse")
                )
        judge.model.release()
    if not judgments:
        raise UserError(complaints[judges[0]])
    return judgments, [row for runner in runners for row in runner.skipped], runners[0].source


def write_results(
    judgments: list[Judgment], skipped: list[Skipped], data: str | None, served: list[Judge], out: Path
) -> None:
    scored = results.score(judgments)
    skipped = list(dict.fromkeys(skipped + left_out([j for j in judgments if not j.failed])))
    failed = failed_calls(judgments)
    main_judge = usable(judgments)[-1].judge
    usage = {judge.name: {key: n for key, n in judge.usage.items() if not key.startswith("new_")} for judge in served}
    write_json(out / "results.json", report.as_json(scored, main_judge, data, skipped, failed, usage))
    record_output(out / "results.json", "evaluate.py")
    report.write_html(out / "report.html", scored, skipped, failed)
    record_output(out / "report.html", "evaluate.py")

    print(*map(report.as_table, scored), sep="\n\n")
    for rows, what in [(skipped, "rows were skipped, in whole or in part"), (failed, "calls failed (rerun to retry)")]:
        if rows:
            warn("\n  ".join([f"{len(rows)} {what}. results.json lists them:", *map(str, rows[:5])]))
    for judge in served:
        print(judge.describe_usage())
    print(f"the report is {out / 'report.html'}, and the metrics are in {out / 'results.json'}")


def evaluate(arguments: argparse.Namespace) -> None:
    out: Path = arguments.out or default_out(Path(arguments.ckpt[-1] if arguments.ckpt else "rescored").resolve())
    if ranks.is_main():
        require_writable(out)
    judgments, skipped = load_judgments(arguments) if arguments.judgments else ([], [])
    inputs = [path.resolve() for path in saved_judgments.files_at(arguments.judgments or [])]
    is_in_place = (out / saved_judgments.FILE).resolve() in inputs
    require_own_results(out, is_in_place)
    data, judges = None, []
    complaints: dict[Judge, str] = {}
    if arguments.ckpt:
        if is_in_place:
            raise UserError(f"--out {out} would overwrite the judgments to compare with: name another folder")
        judges = load_judges(arguments, out)
        fresh, unusable, data = run_judges(arguments, judges, complaints)
        judgments += fresh
        skipped += unusable
    if ranks.is_main():
        require_own_results(out, is_in_place)  # again, since they may have been edited while the judges ran
        if not is_in_place:
            saved_judgments.write(out / saved_judgments.FILE, judgments)
            record_output(out / saved_judgments.FILE, "evaluate.py")
        write_results(judgments, skipped, data, judges if arguments.endpoint else [], out)
        for judge in judges:
            verdicts = [j for j in usable(judgments) if j.judge == judge.name and j.probe != "direct"]
            if judge in complaints:
                judge.complain(complaints[judge])
            elif not any(j.scores for j in verdicts):
                judge.complain_of_format(verdicts[0].text, expected_format(arguments.verdict_format))


def main() -> None:
    with command():
        arguments = parse_arguments()
        if (count := ranks_to_start(arguments, arguments.ckpt)) > 1:
            launch("evaluate.py", count)
        else:
            evaluate(arguments)


if __name__ == "__main__":
    main()

"""Judge your own cases.

python sample.py --ckpt runs/tiny --image a.png --question "..." --response "..." --response "..."
python sample.py --ckpt runs/tiny --data cases.jsonl --out verdicts.jsonl
python sample.py --ckpt NAME --endpoint http://localhost:8000/v1 --data cases.jsonl --orders 2 --samples 4
"""

import argparse
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path

from pj.case import Case
from pj.data.cells import TableRow
from pj.data.rows import RowReader, read_cases
from pj.data.splits import data_files
from pj.data.verdict_files import verdict_writer
from pj.inference.judge import Judge
from pj.inference.verdicts import Verdict
from pj.ranking import LETTERS
from pj.runtime import ranks
from pj.runtime.errors import Skipped, UnusableRow, UserError, require_usable
from pj.runtime.outputs import output_file, require_replaceable
from pj.runtime.settings import Count, Natural, Temperature, flag_of
from pj.runtime.storage import lock_folder
from pj.scripts.flags import command, judge_options, judge_parser
from pj.scripts.launcher import launch, ranks_to_start


def parse_arguments() -> argparse.Namespace:
    parser = judge_parser(__doc__, required=True)
    add = parser.add_argument
    add("--image", action="append", default=[], help="once for each image, if any")
    add("--question")
    add("--response", action="append", default=[], help="once for each response, up to 10")
    add("--rubric", help="what the judge is to score by")
    add("--reference", help="a good answer, which the judge is shown")
    add("--data", help="a file, folder or hub dataset of cases, in place of the flags above")
    add("--out", type=Path, help="write the verdicts here: as JSON Lines, or a .csv or .tsv table")
    add("--shuffle", action=argparse.BooleanOptionalAction, default=True, help="show responses in a random order")
    add("--orders", type=flag_of(Count), default=1, help="show the responses in this many orders, and average")
    add("--samples", type=flag_of(Count), default=1, help="sample this many verdicts on each order, and average")
    add("--temperature", type=flag_of(Temperature), help="default: greedy for one sample, 1 for several")
    add("--seed", type=flag_of(Natural), default=0)
    arguments = parser.parse_args()
    one_case = [arguments.question, arguments.response, arguments.image, arguments.rubric, arguments.reference]
    if arguments.out and arguments.out.suffix.lower() in (".xlsx", ".parquet", ".arrow"):
        parser.error(f"--out can't write {arguments.out.suffix} files: name a .jsonl, .csv or .tsv file")
    if any(one_case) if arguments.data else arguments.question is None or not arguments.response:
        parser.error("give either --data, or --question with at least one --response")
    return arguments


def cases_to_judge(arguments: argparse.Namespace) -> tuple[list[Case], list[Skipped]]:
    if arguments.data:
        if arguments.out and arguments.out.resolve() in map(Path.resolve, data_files(arguments.data, "judging")):
            raise UserError(f"--out {arguments.out} would overwrite the cases: name another file")
        return read_cases(arguments.data, "judging", arguments.columns)
    row = {"images": arguments.image, "question": arguments.question, "responses": arguments.response}
    row |= {name: text for name in ("rubric", "reference") if (text := getattr(arguments, name))}
    try:
        return [RowReader().case(row, where="the case")], []
    except UnusableRow as reason:
        raise UserError(f"the case can't be judged: {reason}") from None


def as_text(verdict: Verdict) -> str:
    lines = []
    for vote in verdict.votes:
        if vote.order != sorted(vote.order) or len(verdict.votes) > 1:
            lines.append(f"--- shown as {''.join(LETTERS[i] for i in vote.order)}, scores {vote.scores or 'unparsed'}")
        lines += [vote.text, ""]
    if verdict.scores is None:
        return "\n".join([*lines, "no verdict: expected a score for each response, after any </think>"])
    lines += [f"winner: {verdict.winner or 'none, it is a tie'}"] if len(verdict.scores) > 1 else []
    lines += [f"scores: {[round(score, 2) for score in verdict.scores]}", f"ranking: {verdict.ranking}"]
    figures = {"confidence": verdict.confidence, "agreement": verdict.agreement}
    return "\n".join(lines + [f"{name}: {value:.2f}" for name, value in figures.items() if value is not None])


def sample(arguments: argparse.Namespace, locks: ExitStack) -> None:
    cases, skipped = cases_to_judge(arguments)
    path: Path | None = arguments.out
    replies = Path(f"{path}.replies")
    if path:
        require_replaceable(path, "sample.py", looks_like_output=replies.exists())
        locks.enter_context(lock_folder(replies))
    judge = Judge(arguments.ckpt, replies=replies if path and arguments.data else None, **judge_options(arguments))
    voting = {name: getattr(arguments, name) for name in ("orders", "samples", "temperature", "seed", "shuffle")}
    verdicts = judge.judge(cases, **voting, progress=bool(arguments.data))
    if not ranks.is_main():
        list(verdicts)
        return

    extras = ["confidence"] if arguments.expected else []
    extras += ["agreement", "votes"] if max(arguments.orders, arguments.samples) > 1 else []
    reading: dict[str, object] = {"judge": judge.name, "fingerprint": judge.fingerprint, "columns": arguments.columns}
    reading |= {
        "table": isinstance(cases[0].row, TableRow),
        "scale": judge.verdict_format.scale,
        "ratings": judge.ratings,
    }
    judged: list[Verdict] = []
    with output_file(path, "sample.py") if path else nullcontext(sys.stdout) as out:
        write = verdict_writer(out, path, cases, extras, {key: value for key, value in reading.items() if value})
        for case, verdict in zip(cases, verdicts, strict=True):
            if verdict.error:
                skipped.append(Skipped(case.where, verdict.error))
                continue
            judged.append(verdict)
            if arguments.data or path:
                write(case, vars(verdict) | {"votes": [*map(asdict, verdict.votes)]})
            else:
                print(as_text(verdict))
        if judge.failures and not judged:
            raise judge.server_error()
        require_usable(arguments.data or "the command line", len(judged), skipped)

    unparsed = sum(verdict.scores is None for verdict in judged)
    lines = [f"skipped {row}" for row in skipped] + ([judge.describe_usage()] if arguments.endpoint else [])
    lines += [f"{len(judged)} judged, {unparsed} of them unparsed; {len(skipped)} skipped"] if arguments.data else []
    sys.stderr.writelines(f"{line}\n" for line in lines)
    if judge.failures:
        raise judge.server_error()
    if unparsed == len(judged) and (arguments.data or arguments.endpoint):
        judge.complain(judge.why_nothing_parsed(judged[-1].text, len(judged[-1].votes[0].order)))


def main() -> None:
    with command(), ExitStack() as locks:
        arguments = parse_arguments()
        if (count := ranks_to_start(arguments, [arguments.ckpt], is_one_case=not arguments.data)) > 1:
            launch("sample.py", count)
        else:
            sample(arguments, locks)


if __name__ == "__main__":
    main()

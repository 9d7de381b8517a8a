"""Judge your own cases.

python sample.py --ckpt runs/tiny --image a.png --question "..." --response "..." --response "..."
python sample.py --ckpt runs/tiny --data cases.jsonl --out verdicts.jsonl
python sample.py --ckpt NAME --endpoint http://localhost:8000/v1 --data cases.jsonl --orders 2 --samples 4
"""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from pj.case import Case
from pj.data.cases import Skipped, require_usable
from pj.data.files import TABLE_SUFFIXES
from pj.data.images import ImageSpool, load_image
from pj.data.rows import case_from_row, read_cases
from pj.data.splits import data_files
from pj.inference.judge import Judge
from pj.inference.verdict_files import verdict_writer
from pj.inference.verdicts import Verdict
from pj.reward import LETTERS
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.outputs import output_file, require_replaceable
from pj.runtime.settings import Count, Natural, Temperature, flag_of
from pj.scripts.flags import command, judge_options, judge_parser
from pj.scripts.launcher import launch, ranks_to_start


def parse_arguments() -> argparse.Namespace:
    parser = judge_parser(__doc__, required=True)
    parser.add_argument("--image", action="append", default=[], help="once for each image, if any")
    parser.add_argument("--question")
    parser.add_argument("--response", action="append", default=[], help="once for each response, up to 10")
    parser.add_argument("--rubric", help="what the judge is to score by")
    parser.add_argument("--reference", help="a good answer, which the judge is shown")
    parser.add_argument("--data", help="a file, folder or hub dataset of cases, in place of the flags above")
    parser.add_argument("--out", type=Path, help="write the verdicts here: as JSON Lines, or a .csv or .tsv table")
    parser.add_argument("--shuffle", action="store_true", help="show each case's responses in a random order")
    averaging = parser.add_argument_group("averaging")
    averaging.add_argument("--orders", type=flag_of(Count), default=1, help="show the responses in this many orders")
    averaging.add_argument("--samples", type=flag_of(Count), default=1, help="sample this many verdicts on each order")
    averaging.add_argument(
        "--temperature", type=flag_of(Temperature), help="default: greedy for one sample, 1 for several"
    )
    averaging.add_argument("--seed", type=flag_of(Natural), default=0)
    arguments = parser.parse_args()
    if arguments.data and (
        arguments.image or arguments.question or arguments.response or arguments.rubric or arguments.reference
    ):
        parser.error("give --data, or --question with its --response and --image flags, but not both")
    if not arguments.data and (arguments.question is None or not arguments.response):
        parser.error("give --question and at least one --response, or else --data")
    return arguments


def cases_to_judge(arguments: argparse.Namespace) -> tuple[list[Case], list[Skipped]]:
    if arguments.data:
        inputs = data_files(arguments.data, "judging")
        if arguments.out and any(arguments.out.resolve() == path.resolve() for path in inputs):
            raise UserError(f"--out {arguments.out} would overwrite the cases: name another file")
        return read_cases(arguments.data, "judging", ImageSpool(), keep_rows=True, columns=arguments.columns)
    row = {"images": arguments.image, "question": arguments.question, "responses": arguments.response}
    row |= {"rubric": arguments.rubric, "reference": arguments.reference}
    try:
        case = case_from_row(row, 0, Path(), "the case")
        for image in case.images:
            load_image(image)
    except UnusableRow as reason:
        raise UserError(f"the case can't be judged: {reason}") from None
    return [case], []


def how_it_was_read(arguments: argparse.Namespace) -> dict[str, Any]:
    """What a verdict records, so that its row can be read again with no flags."""
    reading: dict[str, Any] = {"columns": arguments.columns} if arguments.columns else {}
    if arguments.data and data_files(arguments.data, "judging")[0].suffix.lower() in TABLE_SUFFIXES:
        reading["table"] = True
    return reading


def as_text(verdict: Verdict) -> str:
    lines = []
    for vote in verdict.votes:
        if len(verdict.votes) > 1:
            lines.append(f"--- shown as {''.join(LETTERS[i] for i in vote.order)}, scores {vote.scores or 'unparsed'}")
        lines += [vote.text, ""]
    if verdict.scores is None:
        return "\n".join([*lines, "no verdict: expected a score for each response, after any </think>"])
    lines += [f"winner: {verdict.winner or 'none, it is a tie'}"] if len(verdict.scores) > 1 else []
    lines += [f"scores: {[round(score, 2) for score in verdict.scores]}", f"ranking: {verdict.ranking}"]
    if verdict.confidence is not None:
        lines.append(f"confidence: {verdict.confidence:.2f}")
    if len(verdict.votes) > 1:
        parsed = f"{sum(vote.scores is not None for vote in verdict.votes)} of {len(verdict.votes)} votes parsed"
        lines.append(f"agreement: {'unknown' if verdict.agreement is None else f'{verdict.agreement:.2f}'} ({parsed})")
    return "\n".join(lines)


def sample(arguments: argparse.Namespace) -> None:
    cases, skipped = cases_to_judge(arguments)
    if arguments.shuffle:
        cases = [replace(case, order_is_label=True) for case in cases]
    path: Path | None = arguments.out
    replies = f"{path}.replies" if path and arguments.data else None
    if path:  # without a record, a file of verdicts is recognised by the saved replies beside it
        require_replaceable(path, "sample.py", is_ours=lambda old: Path(f"{old}.replies").exists())
    judge = Judge(arguments.ckpt, replies=replies, **judge_options(arguments))
    averaging = {name: getattr(arguments, name) for name in ("orders", "samples", "temperature", "seed")}
    extras = ["confidence"] if arguments.expected else []
    if max(arguments.orders, arguments.samples) > 1:
        extras += ["agreement", "votes"]
    verdicts = judge.judge(cases, **averaging, progress=bool(arguments.data))
    if not ranks.is_main():
        list(verdicts)
        return

    judged, unparsed, text = 0, 0, ""
    with output_file(path, "sample.py") if path else nullcontext(sys.stdout) as out:
        write = verdict_writer(out, path, cases, extras, how_it_was_read(arguments))
        for case, verdict in zip(cases, verdicts, strict=True):
            if verdict.error:
                skipped.append(Skipped(case.where, verdict.error))
                continue
            judged, unparsed, text = judged + 1, unparsed + (verdict.scores is None), verdict.text
            if arguments.data or path:
                write(case, verdict)
            else:
                print(as_text(verdict))
        if judge.failures and not judged:
            raise judge.server_error()
        require_usable(arguments.data or "the command line", judged, skipped)
    if arguments.endpoint:
        print(judge.describe_usage(), file=sys.stderr)
    for row in skipped:
        print(f"skipped {row}", file=sys.stderr)
    if arguments.data:
        print(f"{judged} judged, {unparsed} of them unparsed; {len(skipped)} skipped", file=sys.stderr)
    if unparsed == judged and (arguments.data or judge.address):
        judge.complain_of_format(text)


def main() -> None:
    with command():
        arguments = parse_arguments()
        if (count := ranks_to_start(arguments, [arguments.ckpt], is_one_case=not arguments.data)) > 1:
            launch("sample.py", count)
        else:
            sample(arguments)


if __name__ == "__main__":
    main()

"""Judge your own cases.

python sample.py --ckpt runs/tiny --image a.png --question "..." --response "..." --response "..."
python sample.py --ckpt runs/tiny --data cases.jsonl --out verdicts.jsonl
"""

import argparse
import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from pj.arguments import judge_options, judge_parser
from pj.cases import Case, Skipped, case_from_row, read_cases, require_usable
from pj.errors import UnusableRow, UserError, short_errors
from pj.files import data_files
from pj.images import load_image
from pj.judge import Judge, Verdict, locate
from pj.storage import whole_file


def parse_arguments() -> argparse.Namespace:
    parser = judge_parser(__doc__)
    parser.add_argument("--image", action="append", default=[], help="once for each image, if any")
    parser.add_argument("--question")
    parser.add_argument("--response", action="append", default=[], help="once for each response, up to 10")
    parser.add_argument("--data", help="a file of cases, in place of the three flags above")
    parser.add_argument("--out", type=Path, help="write the verdicts here, as JSON Lines")
    arguments = parser.parse_args()
    if arguments.data and (arguments.image or arguments.question or arguments.response):
        parser.error("give --data, or --question with its --response and --image flags, but not both")
    if not arguments.data and (arguments.question is None or not arguments.response):
        parser.error("give --question and at least one --response, or else --data")
    return arguments


def cases_to_judge(arguments: argparse.Namespace) -> tuple[list[Case], list[Skipped]]:
    if arguments.data:
        inputs = data_files(arguments.data, "validation")
        if arguments.out and any(arguments.out.resolve() == path.resolve() for path in inputs):
            raise UserError(f"--out {arguments.out} would overwrite the cases: name another file")
        return read_cases(arguments.data, "validation")
    row = {"images": arguments.image, "question": arguments.question, "responses": arguments.response}
    try:
        case = case_from_row(row, 0, Path(), "the case")
        for image in case.images:
            load_image(image)
    except UnusableRow as reason:
        raise UserError(f"the case can't be judged: {reason}") from None
    return [case], []


def readable(verdict: Verdict) -> str:
    if verdict.scores is None:
        return f"{verdict.text}\n\nno verdict: the text doesn't close its thinking and then score each response"
    return f"{verdict.text}\n\nscores: {verdict.scores}\nranking: {verdict.ranking}"


def sample(arguments: argparse.Namespace) -> None:
    cases, skipped = cases_to_judge(arguments)
    weights, _ = locate(arguments.ckpt, arguments.base, arguments.base_adapter)
    judged = unparsed = 0
    with whole_file(arguments.out) if arguments.out else nullcontext(sys.stdout) as out:
        judge = Judge(weights, max_images=max(len(case.images) for case in cases), **judge_options(arguments))
        for result in judge.judge(cases):
            if isinstance(result, Skipped):
                skipped.append(result)
                continue
            judged, unparsed = judged + 1, unparsed + (result.scores is None)
            line = json.dumps(asdict(result)) if arguments.data or arguments.out else readable(result)
            print(line, file=out, flush=True)
        require_usable(arguments.data or "the command line", judged, skipped)
    for row in skipped:
        print(f"skipped {row}", file=sys.stderr)
    if arguments.data:
        print(f"{judged} judged, {unparsed} of them unparsed; {len(skipped)} skipped", file=sys.stderr)


def main() -> None:
    with short_errors():
        sample(parse_arguments())


if __name__ == "__main__":
    main()

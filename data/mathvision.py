"""Make right-versus-wrong pairs from graded MATH-Vision responses.

    python data/mathvision.py --source graded.jsonl --out data/mathvision

A source row has `id`, `image`, `question`, `options`, `answer`, and `responses`: a list of {text, correct}.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from pj.data.files import read_rows
from pj.reward import LETTERS
from pj.runtime.errors import UserError, exit_on_user_error
from pj.runtime.outputs import output_file

VALIDATION_EVERY = 5  # one question in five is held out, with all of its pairs


def pairs(row: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    options = [f"({letter}) {text}" for letter, text in zip(LETTERS, row["options"], strict=False) if text != letter]
    shared = {
        "images": [str((folder / row["image"]).resolve())],
        "question": "\n".join([row["question"], *options]),
        "ranking": "AB",
        "answer": row["answer"],
        "source": "mathvision",
    }
    right, wrong = ([r["text"] for r in row["responses"] if r["correct"] == grade] for grade in (True, False))
    choices = [[better, worse] for better in right for worse in wrong]
    return [{"id": f"{row['id']}-{i}", "responses": responses, **shared} for i, responses in enumerate(choices)]


def convert(source: Path, out: Path) -> None:
    splits: dict[str, list[dict[str, Any]]] = {"train": [], "validation": []}
    for number, (where, row) in enumerate(read_rows(source)):
        try:
            splits["train" if number % VALIDATION_EVERY else "validation"] += pairs(row, source.parent)
        except (KeyError, TypeError) as error:
            raise UserError(f"{where} is not a graded row ({error!r}). --help has the layout") from None
    if not any(splits.values()):
        raise UserError(f"{source} gives no pair: a row needs both a correct response and a wrong one")
    for split, cases in splits.items():
        with output_file(out / f"{split}.jsonl", "mathvision.py") as file:
            file.writelines(json.dumps(case) + "\n" for case in cases)
        print(f"{out / split}.jsonl: {len(cases)} pairs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("data/mathvision"))
    arguments = parser.parse_args()
    with exit_on_user_error():
        convert(arguments.source, arguments.out)


if __name__ == "__main__":
    main()

"""Build triplets from labelled images, with no generator: each wrong answer is another image's right one.

python data/labelled.py --source photos --question "Which fruit or vegetable is this?" --out data/photos
python data/labelled.py --source answers.csv --out data/mine
"""

import argparse
import json
import os
import random
from collections import Counter
from pathlib import Path

from pj.builders.draft import Draft, apply, kept
from pj.builders.duplicates import MAX_HELD_OUT, check_images, hold_out
from pj.builders.labelled.sources import question_key, read_file, read_folders, set_answers
from pj.builders.labelled.swaps import write_responses
from pj.builders.summary import BUILDER, SPLITS, check_out, no_triplets_error, write_summary
from pj.evals.judgments import grouped
from pj.runtime.errors import UnusableRow, UserError, exit_on_user_error
from pj.runtime.outputs import output_file
from pj.runtime.ranks import seed_for
from pj.runtime.settings import HeldOutShare, Natural, flag_of
from pj.runtime.storage import lock_folder
from pj.scripts.flags import new_parser

MARK = "by the source's labels"  # in each row's `labelled`


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, required=True, help="a folder of class folders, or a file of rows")
    add("--question", help="what a class folder's name is the answer to; in a file, for rows that have none")
    add("--out", type=Path, default=Path("data/labelled"))
    add("--classes", nargs="+", action="extend", default=[], metavar="FOLDER", help="use only these class folders")
    add("--images", type=Path, metavar="FOLDER", help="where a file's image paths start (default: beside it)")
    add("--validation_share", type=flag_of(HeldOutShare), default=0.2, help="of the images, if not already split")
    add("--seed", type=flag_of(Natural), default=0)
    return parser.parse_args()


def read_examples(flags: argparse.Namespace, source: Path) -> list[Draft]:
    if source.is_dir():
        examples = list(read_folders(source, flags.question, {name.rstrip("/") for name in flags.classes}))
    elif flags.classes or not source.exists():
        raise UserError(f"{source}: no such {'folder of classes' if flags.classes else 'file or folder'}")
    else:
        examples = list(read_file(source, flags.question, flags.images or source.parent, flags.out / "images"))
    apply(set_answers, examples)
    apply(check_images, examples)
    drop_repeats(examples)
    return examples


def build(flags: argparse.Namespace, source: Path) -> None:
    examples = read_examples(flags, source)
    given = [example for example in kept(examples) if example.split == "validation"]
    others = [example for example in kept(examples) if example.split != "validation"]
    class_sizes = Counter(example.answer for example in kept(examples) if source.is_dir())
    if class_sizes:  # which makes it obvious if --source is one folder level off
        print(f"{len(class_sizes)} classes:", ", ".join(f"{name} ({n})" for name, n in class_sizes.most_common(20)))
    candidates = [example for example in others if class_sizes[example.answer] != 1]
    hold_out(others, given or choose_held_out(candidates, flags.validation_share, flags.seed))
    for example in kept(others):
        if given and example.split == "validation":
            example.dropped = UnusableRow("its image, or a copy of it, is held out for validation")

    triplets = []
    warnings = []
    for split in SPLITS:  # separately, so that no validation label leaks into a training case
        members = [example for example in kept(examples) if example.split == split]
        made, borrowed = write_responses(members, random.Random(seed_for(flags.seed, split)))
        if not made and split == "train":
            raise no_triplets_error(flags.out, examples, f"{source} needs two training images with different answers")
        write_cases(flags.out / f"{split}.jsonl", made)
        triplets += made
        if (repeated := len(made) - len(kept(members))) > 0.1 * len(members):
            warnings.append(f"{repeated} of {len(made)} {split} cases show an image again, to balance a common answer")
        if borrowed:
            warnings.append(f"in {borrowed} {split} cases the wrong answer is another question's: check blind_accuracy")
    settings = {name: getattr(flags, name) for name in ("question", "classes", "seed")}
    settings |= {"source": str(source.resolve()), "validation_share": None if given else flags.validation_share}
    write_summary(flags.out, examples, triplets, settings, Counter(), *warnings)


def drop_repeats(examples: list[Draft]) -> None:
    """Keep one example per image and question, preferring validation. If their answers conflict, drop them all."""
    ordered = sorted(kept(examples), key=lambda example: example.split != "validation")
    for first, *others in grouped(ordered, lambda example: (example.subject, question_key(example))).values():
        for other in others:
            other.dropped = UnusableRow("another row has the same image and question", first.where)
        conflicts = [f"{first.where} and {other.where}" for other in others if other.accepted[0] not in first.accepted]
        for example in (first, *others) if conflicts else ():
            example.dropped = UnusableRow("its image has two different answers", conflicts[0])


def choose_held_out(examples: list[Draft], share: float, seed: int) -> list[Draft]:
    """Sample every answer in proportion, by taking evenly spaced examples once they are sorted by answer."""
    by_image = {example.subject: example for example in examples}
    ordered = sorted(by_image.values(), key=lambda example: (example.accepted[0], seed_for(seed, example.subject)))
    wanted = max(2, round(share * len(ordered))) if share else 0  # it takes two to swap answers
    count = min(wanted, MAX_HELD_OUT, len(ordered) - 2)
    chosen = [ordered[(2 * i + 1) * len(ordered) // (2 * count)] for i in range(count)]
    answers = {example.accepted[0] for example in chosen}
    if len(answers) == 1:  # the other answers were too rare to be sampled
        chosen += [example for example in ordered if example.accepted[0] not in answers][:1]
    return chosen


def write_cases(path: Path, triplets: list[Draft]) -> None:
    with output_file(path, BUILDER) as file:
        for triplet in triplets:
            images = [os.path.relpath(Path(str(image)).resolve(), path.parent.resolve()) for image in triplet.images]
            case = {"id": triplet.id, "images": images, "question": triplet.question, "responses": triplet.responses}
            case |= {"ranking": "ABC", "answer": triplet.answer, "source": triplet.source}
            print(json.dumps(case | {"labelled": MARK}), file=file)


def main() -> None:
    flags = parse_arguments()
    source = flags.source.expanduser()
    with exit_on_user_error():
        check_out(flags.out, source, ".jsonl", MARK)
        with lock_folder(flags.out):
            build(flags, source)


if __name__ == "__main__":
    main()

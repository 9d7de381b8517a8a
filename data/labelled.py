"""Build triplets from labelled images, with no generator: each wrong answer is another image's right one.

python data/labelled.py --source photos --question "Which fruit or vegetable is this?" --out data/photos
python data/labelled.py --source answers.csv --out data/mine

The source is a folder of class folders, with or without a train/ and test/ level, or a file of rows with `image`,
`question` and a short `answer`. docs/labelled.md has the rest.
"""

import argparse
import json
import os
import random
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pj.evals.judgments import grouped
from pj.ppjd import checks
from pj.ppjd.draft import Drop, Store, apply, undropped
from pj.ppjd.duplicates import NearDuplicates, fingerprint
from pj.ppjd.labels import EMPTY, STRAY, Example, read_folders, read_labelled_rows
from pj.ppjd.splits import MAX_VALIDATION_IMAGES, SPLITS, check_overwrite, split_of_draft
from pj.ppjd.summary import no_triplets_error, write_summary
from pj.ppjd.swaps import write_responses
from pj.runtime.errors import UserError, exit_on_user_error, first_line
from pj.runtime.ranks import seed_for
from pj.runtime.storage import atomic_write, lock_folder, require_writable
from pj.scripts.flags import fraction, non_negative_int

LABELLED = "by the source's labels"  # in every row. A rebuild recognises its own files by it


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--source", required=True, help="a folder of class folders, or a file of rows")
    add("--question", help="what a class folder's name is the answer to; in a file, for rows that have none")
    add("--out", type=Path, default=Path("data/labelled"))
    add("--classes", nargs="+", action="extend", default=[], metavar="FOLDER", help="use only these class folders")
    add("--images", type=Path, metavar="FOLDER", help="where a file's image paths start (default: beside it)")
    add("--validation_share", type=fraction, default=0.2, help="of the images, if not already split (default: 0.2)")
    add("--seed", type=non_negative_int, default=0)
    return parser.parse_args()


def read_examples(source: Path, arguments: argparse.Namespace) -> list[Example]:
    if not source.exists():
        raise UserError(f"{source}: no such file or folder. Check the path")
    if not source.is_dir():
        if arguments.classes:
            raise UserError(f"--classes is for a folder of class folders, and {source} is a file")
        images, embedded = arguments.images or source.parent, arguments.out / "images"
        if not (examples := list(read_labelled_rows(source, arguments.question, images, embedded))):
            raise UserError(f"{source} has no rows")
        return examples
    if not (arguments.question or "").strip():
        raise UserError(f'{source} is a folder: give the --question that its classes answer, such as "What is this?"')
    try:
        return list(read_folders(source, arguments.question, [name.rstrip("/") for name in arguments.classes]))
    except OSError as error:
        raise UserError(f"{source} can't be read: {first_line(error)}") from None


def drop_duplicates(examples: list[Example]) -> None:
    """Keep one example per image and question, preferring validation. If their answers conflict, drop them all."""
    ordered = sorted(undropped(examples), key=lambda example: example.split != "validation")
    for first, *others in grouped(ordered, lambda example: (example.subject, example.question_key)).values():
        for other in others:
            other.dropped = Drop("another row has the same image and question", first.where)
        if conflict := next((other for other in others if other.accepted[0] not in first.accepted), None):
            for example in (first, *others):
                example.dropped = Drop("its image has two different answers", f"{first.where} and {conflict.where}")


def choose_held_out(examples: list[Example], share: float, seed: int, train_only: list[str]) -> list[Example]:
    """A sample stratified by answer: evenly spaced in the examples sorted by answer."""
    by_image = {example.subject: example for example in examples if example.answer not in train_only}
    ordered = sorted(by_image.values(), key=lambda example: (example.accepted[0], seed_for(seed, example.subject)))
    wanted = max(2, round(share * len(ordered))) if share else 0  # it takes two to swap answers
    count = min(wanted, MAX_VALIDATION_IMAGES, len(ordered) - 2)
    chosen = [ordered[(2 * i + 1) * len(ordered) // (2 * count)] for i in range(count)]
    if len(answers := {example.accepted[0] for example in chosen}) == 1:  # the others were too rare to be sampled
        chosen += [example for example in ordered if example.accepted[0] not in answers][:1]
    return chosen


def assign_splits(examples: list[Example], held_out: list[Example]) -> None:
    """Near-duplicates of held-out images go to validation, or are dropped if the source has its own validation set."""
    near_duplicates = NearDuplicates(fingerprint(image) for example in held_out for image in example.images)
    is_given = any(example.split == "validation" for example in held_out)

    def assign(example: Example) -> None:
        if example.split != "validation":
            example.split = split_of_draft(example, near_duplicates)
            if is_given and example.split == "validation":
                raise Drop("its image, or a copy of it, is held out for validation")

    apply(assign, examples)


def folder_warnings(examples: list[Example], lone_classes: list[str]) -> Iterator[str]:
    for what, reason in [("stray files", STRAY), ("empty folders", EMPTY)]:
        if names := [example.where for example in examples if example.dropped and example.dropped.reason == reason]:
            more = ", and more in dropped.jsonl" if names[10:] else ""
            yield f"{what} were left out ({len(names)}): {', '.join(names[:10])}{more}"
    if lone_classes:
        yield f"classes with one photo can't be in both splits ({len(lone_classes)}): {', '.join(lone_classes)}"
    trained_on = {example.answer for example in examples if example.split == "train"}
    if untrained := sorted({example.answer for example in undropped(examples)} - trained_on):
        yield f"classes that are only in validation ({len(untrained)}): {', '.join(untrained)}"


def swap_warnings(triplets: dict[str, list[Example]], borrowed: int) -> Iterator[str]:
    for split, cases in triplets.items():
        uses = Counter(triplet.where for triplet in cases)
        if (repeated := len(cases) - len(uses)) > 0.1 * len(uses):
            yield (
                f"{repeated} of {len(cases)} {split} cases show an image again (one is shown {max(uses.values())} "
                "times), so that a common answer is as often wrong as right"
            )
    if borrowed:
        yield f"in {borrowed} cases the wrong answer is another question's and may be implausible: check blind_accuracy"


def write_cases(path: Path, triplets: list[Example]) -> None:
    with atomic_write(path) as file:
        for triplet in triplets:
            files = [image.resolve() for image in triplet.images if isinstance(image, Path)]
            case = {
                "id": triplet.id,
                "images": [os.path.relpath(image, path.parent.resolve()) for image in files],
                "question": triplet.question,
                "responses": triplet.responses,
                "ranking": "ABC",
                "answer": triplet.answer,
                "source": triplet.source,
                "labelled": LABELLED,
            }
            file.write(json.dumps(case) + "\n")


def is_ours(path: Path) -> bool:
    return path.suffix == ".jsonl" and all(LABELLED.encode() in line for line in path.read_bytes().splitlines())


def build(arguments: argparse.Namespace) -> None:
    source, out = Path(arguments.source).expanduser(), arguments.out
    examples = read_examples(source, arguments)
    apply(partial(checks.check_images, excluded={}), examples)
    drop_duplicates(examples)
    photos = Counter(example.answer for example in undropped(examples) if source.is_dir())
    if photos:  # makes it obvious if --source is one folder level off
        print(f"{len(photos)} classes:", ", ".join(f"{name} ({count})" for name, count in photos.most_common(20)))
    lone_classes = [name for name, count in photos.items() if count == 1]
    given = [example for example in undropped(examples) if example.split == "validation"]
    held_out = given or choose_held_out(undropped(examples), arguments.validation_share, arguments.seed, lone_classes)
    assign_splits(examples, held_out)

    triplets, borrowed, store = {}, 0, Store()
    for split in SPLITS:  # separately, so that no validation label leaks into a training case
        members = [example for example in undropped(examples) if example.split == split]
        triplets[split], count = write_responses(members, random.Random(seed_for(arguments.seed, split)))
        borrowed += count
    kept = [*triplets["train"], *triplets["validation"]]
    for example in [*kept, *(example for example in examples if example.dropped)]:
        store.add(example)
    store.assign_splits(lambda example: example.split)  # type: ignore[attr-defined]
    if not triplets["train"]:
        raise no_triplets_error(out, store, f"{source} needs two training images with different answers", "labelled")

    for split in SPLITS:
        write_cases(out / f"{split}.jsonl", triplets[split])
    settings = {name: getattr(arguments, name) for name in ("question", "classes", "seed")}
    settings["source"] = str(source.resolve())
    settings["validation_share"] = None if given else arguments.validation_share
    warnings = list(folder_warnings(examples, lone_classes)) if source.is_dir() else []
    warnings += swap_warnings(triplets, borrowed)
    write_summary(out, store, None, settings, rows_in=len(examples), warnings=warnings)


def main() -> None:
    arguments = parse_arguments()
    with exit_on_user_error():
        source, out = Path(arguments.source).expanduser().resolve(), arguments.out.resolve()
        if out.is_relative_to(source) or source in [out / f"{split}.jsonl" for split in SPLITS]:
            raise UserError(f"--out {arguments.out} would write into the source: name another folder")
        require_writable(arguments.out)
        check_overwrite(arguments.out, str(source), is_ours)
        with lock_folder(str(arguments.out)):
            build(arguments)


if __name__ == "__main__":
    main()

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
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pj.cli import fraction, non_negative_int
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

LABELLED = "by the source's labels"  # in every row, by which a rebuild also knows its own files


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
    add("--validation_share", type=fraction, default=0.2, help="of the images, if none is set apart (default: 0.2)")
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


def drop_repeats(examples: list[Example]) -> None:
    """Of those with the same images and question, one stays: a held-out one first. If they disagree, none does."""
    repeats = defaultdict(list)
    for example in sorted(undropped(examples), key=lambda example: example.split != "validation"):
        repeats[example.subject, example.question_key].append(example)
    for first, *others in repeats.values():
        for other in others:
            other.dropped = Drop("another row has the same image and question", first.where)
        if rival := next((other for other in others if other.accepted[0] not in first.accepted), None):
            for example in (first, *others):
                example.dropped = Drop("its image has two different answers", f"{first.where} and {rival.where}")


def choose_held_out(examples: list[Example], share: float, seed: int, spared: list[str]) -> list[Example]:
    """Evenly spaced in the order of their answers, so that each answer gives its share."""
    by_image = {example.subject: example for example in examples if example.answer not in spared}
    ordered = sorted(by_image.values(), key=lambda example: (example.accepted[0], seed_for(seed, example.subject)))
    wanted = max(2, round(share * len(ordered))) if share else 0  # it takes two to swap answers
    count = min(wanted, MAX_VALIDATION_IMAGES, len(ordered) - 2)
    chosen = [ordered[(2 * i + 1) * len(ordered) // (2 * count)] for i in range(count)]
    if len(answers := {example.accepted[0] for example in chosen}) == 1:  # the others are too rare for a share
        chosen += [example for example in ordered if example.accepted[0] not in answers][:1]
    return chosen


def divide(examples: list[Example], held_out: list[Example]) -> None:
    """Resized copies follow a held-out image. One that the source puts in train is dropped, so its test set stays."""
    near_duplicates = NearDuplicates(fingerprint(image) for example in held_out for image in example.images)
    is_given = any(example.split == "validation" for example in held_out)

    def place(example: Example) -> None:
        if example.split != "validation":
            example.split = split_of_draft(example, near_duplicates)
            if is_given and example.split == "validation":
                raise Drop("its image, or a copy of it, is held out for validation")

    apply(place, examples)


def about_folders(examples: list[Example], lone_classes: list[str]) -> Iterator[str]:
    def dropped_as(reason: str) -> list[str]:
        return [example.where for example in examples if example.dropped and example.dropped.reason == reason]

    for what, names in [("stray files", dropped_as(STRAY)), ("empty folders", dropped_as(EMPTY))]:
        if names:
            more = ", and more in dropped.jsonl" if names[10:] else ""
            yield f"{what} were left out ({len(names)}): {', '.join(names[:10])}{more}"
    if lone_classes:
        yield f"classes with one photo can't be in both splits ({len(lone_classes)}): {', '.join(lone_classes)}"
    trained_on = {example.answer for example in examples if example.split == "train"}
    if untrained := sorted(
        {str(example.answer) for example in undropped(examples) if example.answer not in trained_on}
    ):
        yield f"classes that are only in validation ({len(untrained)}): {', '.join(untrained)}"


def about_swaps(triplets: dict[str, list[Example]], borrowed: int) -> Iterator[str]:
    for split, own in triplets.items():
        uses = Counter(triplet.where for triplet in own)
        if (repeated := len(own) - len(uses)) > 0.1 * len(uses):
            yield (
                f"{repeated} of {len(own)} {split} cases show an image again (one is shown {max(uses.values())} "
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
    drop_repeats(examples)
    photos = Counter(example.answer or "" for example in undropped(examples) if source.is_dir())
    if photos:  # so that a source one level off shows at once
        print(f"{len(photos)} classes:", ", ".join(f"{name} ({count})" for name, count in photos.most_common(20)))
    lone_classes = [name for name, count in photos.items() if count == 1]
    given = [example for example in undropped(examples) if example.split == "validation"]
    divide(
        examples,
        given or choose_held_out(undropped(examples), arguments.validation_share, arguments.seed, lone_classes),
    )

    triplets, borrowed, store = {}, 0, Store()
    for split in SPLITS:  # apart, so that no held-out label shapes a training case
        own = [example for example in undropped(examples) if example.split == split]
        triplets[split], count = write_responses(own, random.Random(seed_for(arguments.seed, split)))
        borrowed += count
    kept = [*triplets["train"], *triplets["validation"]]
    for example in [*kept, *(example for example in examples if example.dropped)]:
        store.add(example)
    store.divide(lambda example: example.split)  # type: ignore[attr-defined]
    if not triplets["train"]:
        raise no_triplets_error(
            out, store, f"{source}: it takes two training images with different answers", "labelled"
        )

    for split in SPLITS:
        write_cases(out / f"{split}.jsonl", triplets[split])
    settings = {name: getattr(arguments, name) for name in ("question", "classes", "seed")}
    settings["source"] = str(source.resolve())
    settings["validation_share"] = None if given else arguments.validation_share
    warnings = [*(about_folders(examples, lone_classes) if source.is_dir() else []), *about_swaps(triplets, borrowed)]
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

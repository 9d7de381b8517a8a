"""Build triplets from labelled images, with no generator: each wrong answer is another image's right one."""

import json
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pj.builders.draft import Store, apply, undropped
from pj.builders.duplicates import NearDuplicates, check_images, fingerprint
from pj.builders.labelled.sources import EMPTY, STRAY, Example, read_examples
from pj.builders.labelled.swaps import write_responses
from pj.builders.splits import BUILDER, MAX_VALIDATION_IMAGES, SPLITS, check_out, choose_split
from pj.builders.summary import no_triplets_error, write_summary
from pj.evals.judgments import grouped
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.outputs import output_file
from pj.runtime.ranks import seed_for
from pj.runtime.storage import lock_folder

LABELLED = "by the source's labels"  # marks every row, so that a rebuild recognises its own files


def build(
    source: str | Path,
    out: str | Path = "data/labelled",
    question: str | None = None,
    classes: Sequence[str] = (),
    images: Path | None = None,
    validation_share: float = 0.2,
    seed: int = 0,
) -> None:
    """Write the triplets to `out`. The arguments are data/labelled.py's flags."""
    source = Path(source).expanduser()
    out = Path(out)
    outputs = [out.resolve() / f"{split}.jsonl" for split in SPLITS]
    if any(path.is_relative_to(source.resolve()) for path in outputs):
        raise UserError(f"--out {out} would write into the source: name another folder")
    check_out(out, source, is_ours)

    with lock_folder(str(out)):
        examples = read_examples(source, question, classes, images, out / "images")
        apply(check_images, examples, {})
        drop_duplicates(examples)
        photos = Counter(example.answer for example in undropped(examples) if source.is_dir())
        if photos:  # makes it obvious if --source is one folder level off
            print(f"{len(photos)} classes:", ", ".join(f"{name} ({n})" for name, n in photos.most_common(20)))
        lone_classes = [name for name, count in photos.items() if count == 1]
        given = [example for example in undropped(examples) if example.split == "validation"]
        assign_splits(examples, given or choose_held_out(undropped(examples), validation_share, seed, lone_classes))

        store = Store()
        triplets = {}
        borrowed = 0
        for split in SPLITS:  # separately, so that no validation label leaks into a training case
            members = [example for example in undropped(examples) if example.split == split]
            triplets[split], count = write_responses(members, random.Random(seed_for(seed, split)))
            store.add(triplets[split])
            borrowed += count
        store.add(example for example in examples if example.dropped)
        store.assign_splits(lambda example: example.split)
        if not triplets["train"]:
            raise no_triplets_error(out, store, f"{source} needs two training images with different answers")

        for split in SPLITS:
            write_cases(out / f"{split}.jsonl", triplets[split])
        share = None if given else validation_share
        settings = dict(question=question, classes=classes, seed=seed, source=str(source.resolve()))
        warnings = list(folder_warnings(examples, lone_classes)) if source.is_dir() else []
        warnings += swap_warnings(triplets, borrowed)
        write_summary(out, store, None, settings | {"validation_share": share}, len(examples), warnings)


def drop_duplicates(examples: list[Example]) -> None:
    """Keep one example per image and question, preferring validation. If their answers conflict, drop them all."""
    ordered = sorted(undropped(examples), key=lambda example: example.split != "validation")
    for first, *others in grouped(ordered, lambda example: (example.subject, example.question_key)).values():
        for other in others:
            other.dropped = UnusableRow("another row has the same image and question", first.where)
        conflicts = [f"{first.where} and {other.where}" for other in others if other.accepted[0] not in first.accepted]
        if conflicts:
            for example in (first, *others):
                example.dropped = UnusableRow("its image has two different answers", conflicts[0])


def choose_held_out(examples: list[Example], share: float, seed: int, train_only: list[str]) -> list[Example]:
    """Sample every answer in proportion, by taking evenly spaced examples once they are sorted by answer."""
    by_image = {example.subject: example for example in examples if example.answer not in train_only}
    ordered = sorted(by_image.values(), key=lambda example: (example.accepted[0], seed_for(seed, example.subject)))
    wanted = max(2, round(share * len(ordered))) if share else 0  # it takes two to swap answers
    count = min(wanted, MAX_VALIDATION_IMAGES, len(ordered) - 2)
    chosen = [ordered[(2 * i + 1) * len(ordered) // (2 * count)] for i in range(count)]
    answers = {example.accepted[0] for example in chosen}
    if len(answers) == 1:  # the other answers were too rare to be sampled
        chosen += [example for example in ordered if example.accepted[0] not in answers][:1]
    return chosen


def assign_splits(examples: list[Example], held_out: list[Example]) -> None:
    """Near-duplicates of held-out images go to validation, or are dropped if the source has its own validation set."""
    near_duplicates = NearDuplicates(fingerprint(image) for example in held_out for image in example.images)
    is_given = any(example.split == "validation" for example in held_out)
    for example in undropped(examples):
        if example.split != "validation":
            example.split = choose_split(example, near_duplicates)
            if is_given and example.split == "validation":
                example.dropped = UnusableRow("its image, or a copy of it, is held out for validation")


def folder_warnings(examples: list[Example], lone_classes: list[str]) -> Iterator[str]:
    for what, reason in [("stray files", STRAY), ("empty folders", EMPTY)]:
        names = [example.where for example in examples if example.dropped and example.dropped.reason == reason]
        if names:
            more = ", and more in dropped.jsonl" if names[10:] else ""
            yield f"{what} were left out ({len(names)}): {', '.join(names[:10])}{more}"
    if lone_classes:
        yield f"classes with one photo can't be in both splits ({len(lone_classes)}): {', '.join(lone_classes)}"
    trained_on = {example.answer for example in examples if example.split == "train"}
    untrained = sorted({example.answer for example in undropped(examples)} - trained_on)
    if untrained:
        yield f"classes that are only in validation ({len(untrained)}): {', '.join(untrained)}"


def swap_warnings(triplets: dict[str, list[Example]], borrowed: int) -> Iterator[str]:
    for split, cases in triplets.items():
        uses = Counter(triplet.where for triplet in cases)
        repeated = len(cases) - len(uses)
        if repeated > 0.1 * len(uses):
            yield (
                f"{repeated} of {len(cases)} {split} cases show an image again (one is shown {max(uses.values())} "
                "times), so that a common answer is as often wrong as right"
            )
    if borrowed:
        yield f"in {borrowed} cases the wrong answer is another question's and may be implausible: check blind_accuracy"


def write_cases(path: Path, triplets: list[Example]) -> None:
    with output_file(path, BUILDER) as file:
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

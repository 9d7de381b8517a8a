"""What a build did: summary.json, dropped.jsonl, samples.html and a few lines for the terminal.

It also measures how well rules that never see the image find r_c, since a judge could learn those shortcuts too.
"""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import Levenshtein

from pj.builders.draft import FAILED, FEW_WORDS, WORD, Draft, Store
from pj.builders.splits import FORMAT, SPLITS
from pj.data.answers import final_answer
from pj.data.pages import data_uri, write_page
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.storage import atomic_write, write_json

CHANCE = 1 / 3
RULES = ("longest", "shortest", "most like the others", "least like the others")
SAMPLES = 20


def write_summary(
    out: Path,
    store: Store,
    usage: Counter[str] | None,
    settings: dict[str, Any],
    rows_in: int | None = None,
    warnings: Sequence[str] = (),
) -> None:
    """Write and print the summary. `usage` is None for a build from labels, where a row may give several triplets."""
    sources: Counter[str] = Counter()
    credit = dict.fromkeys(RULES, 0.0)
    answer_only = 0
    samples: list[Draft] = []
    rng = random.Random(0)
    for number, draft in enumerate(store.triplets()):
        sources[draft.source] += 1
        credit = {rule: credit[rule] + value for rule, value in shortcut_credit(draft.responses).items()}
        answer_only += changes_only_its_answer(*draft.responses[:2])
        slot = number if number < SAMPLES else rng.randint(0, number)  # reservoir sampling
        if slot < SAMPLES:
            samples[slot : slot + 1] = [draft]

    sizes = store.split_sizes()
    dropped = {reason: count for reason, count, _ in store.reasons()}
    summary = {
        "format": FORMAT,
        "rows_in": rows_in or sizes.total() + sum(dropped.values()),
        "rows_out": sizes.total(),
        **{split: sizes[split] for split in SPLITS},
        "sources": sources,
        "dropped": dropped,
        "usage": {"calls": 0, "prompt_tokens": 0, "completion_tokens": 0, **(usage or {})},
        "text_only_rules": {rule: total / sizes.total() for rule, total in credit.items()},
    }
    summary |= {"warnings": [*warnings, *_warnings(summary, answer_only, settings)], "settings": settings}
    _write_dropped(out, store)
    write_json(out / "summary.json", summary)
    context = {"summary": summary, "samples": samples, "edits": _edits, "data_uri": data_uri}
    write_page(out / "samples.html", "builders/samples.html", from_labels=usage is None, **context)
    _print(summary)
    print(f"the data is in {out}. Look through {out / 'samples.html'} before you train on it")


def no_triplets_error(out: Path, store: Store, problem: str) -> UserError:
    if ranks.is_main():
        _write_dropped(out, store)
    reasons = "".join(f"\n  {count} rows: {reason}. The first: {first}" for reason, count, first in store.reasons()[:5])
    return UserError(f"{problem}. See {out / 'dropped.jsonl'} and docs/building.md{reasons}")


def shortcut_credit(responses: Sequence[str]) -> dict[str, float]:
    """Give each rule's chance of picking the first response, if ties are broken at random."""
    words = [WORD.findall(response) for response in responses]
    lengths = [float(len(response)) for response in responses]
    similarity = [round(sum(Levenshtein.ratio(one, other) for other in words), 9) for one in words]
    picks = [(values, pick(values)) for values in (lengths, similarity) for pick in (max, min)]  # in RULES' order
    return {rule: (values[0] == best) / values.count(best) for rule, (values, best) in zip(RULES, picks, strict=True)}


def changes_only_its_answer(correct: str, misread: str) -> bool:
    """Whether r_p keeps r_c's reasoning, which leads to the true answer. A few words are no reasoning."""
    before, after = (text.rpartition(final_answer(text) or "\0")[0] for text in (correct, misread))
    return before == after and len(before.split()) > FEW_WORDS


def is_well_above_chance(share: float, rows: int) -> bool:
    standard_error = math.sqrt(CHANCE * (1 - CHANCE) / rows)
    return share - CHANCE > max(0.1, 2.5 * standard_error)


def _warnings(summary: dict[str, Any], answer_only: int, settings: dict[str, Any]) -> Iterator[str]:
    rows = summary["rows_out"]
    held_out = summary["validation"]
    for rule, share in summary["text_only_rules"].items():
        if is_well_above_chance(share, rows):
            yield f'the rule "{rule}" finds r_c in {share:.0%} of rows with no image, so a judge can learn it too'
    if answer_only:
        yield f"in {answer_only} rows r_p changes only its final answer, so its own text gives it away"
    if FAILED in summary["dropped"]:
        yield f"{summary['dropped'][FAILED]} calls failed: dropped.jsonl says why, and a rerun retries only those"
    if rows < (settings.get("count") or 0):
        yield f"the source gave {rows} rows of the {settings['count']} that were asked for"
    if settings["validation_share"] != 0 and not held_out:  # None: the source has its own validation split
        yield "the validation split is empty, as there are too few different images"
    elif settings["validation_share"] and held_out > max(20, 3 * settings["validation_share"] * rows):
        yield "validation has far more rows than its share, as many rows show the same images"


def _print(summary: dict[str, Any]) -> None:
    print("{rows_in} rows in, {rows_out} out: {train} to train on, {validation} to validate".format(**summary))
    for reason, count in summary["dropped"].items():
        print(f"{count:>8} dropped: {reason}")
    usage = summary["usage"]
    if usage["calls"]:
        print("{calls} calls, {prompt_tokens} prompt and {completion_tokens} completion tokens".format(**usage))
    rules = ", ".join(f"{rule} {share:.2f}" for rule, share in summary["text_only_rules"].items())
    print(f"text-only rules find r_c (chance is 0.33): {rules}")
    for warning in summary["warnings"]:
        warn(warning)


def _write_dropped(out: Path, store: Store) -> None:
    with atomic_write(out / "dropped.jsonl") as file:
        file.writelines(json.dumps(row) + "\n" for row in store.dropped())


def _edits(before: str, after: str) -> Iterator[tuple[bool, str]]:
    """Yield the pieces of `after`, each with whether it is new."""
    old, new = (re.findall(r"[A-Za-z0-9]+|\s+|.", text) for text in (before, after))
    for change, _, _, start, end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if end > start:
            yield change != "equal", "".join(new[start:end])

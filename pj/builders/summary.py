"""A build's folder: its check before the build, and summary.json, dropped.jsonl and samples.html after it.

The summary measures how well rules that never see the image find r_c, since a judge could learn those shortcuts too.
"""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean
from typing import Any

import Levenshtein

from pj.builders.draft import FAILED, FEW_WORDS, WORD, Draft
from pj.data.answers import final_answer
from pj.data.files import SUFFIXES
from pj.data.pages import data_uri, render
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.outputs import require_replaceable
from pj.runtime.storage import atomic_write, read_stored, write_json

FORMAT = 1
BUILDER = "a data builder"  # the command that the splits' records name
SPLITS = ("train", "validation")
CHANCE = 1 / 3
RULES = ("longest", "shortest", "most like the others", "least like the others")
SAMPLES = 20


def check_out(out: Path, source: Path, suffix: str, mark: str) -> None:
    """Refuse a folder that lies in the source, or whose splits aren't as this builder left them for this source.

    A split that has no record is recognised by the `mark` that this builder writes near its end.
    """
    if any((out / f"{split}{suffix}").resolve().is_relative_to(source.resolve()) for split in SPLITS):
        raise UserError(f"--out {out} would write into the source: name another folder")
    if (out / "summary.json").exists():
        built_from = read_stored(out / "summary.json", FORMAT).get("settings", {}).get("source", "")
        if Path(built_from).resolve() != source.resolve():
            raise UserError(f"{out} was built from {built_from}: choose another --out, or delete its summary.json")
    for path in filter(Path.is_file, (out / f"{split}{ending}" for split in SPLITS for ending in SUFFIXES)):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**16))
            is_marked = path.suffix == suffix and mark.encode() in file.read()
        require_replaceable(path, BUILDER if path.suffix == suffix else "this builder", looks_like_output=is_marked)


def write_summary(
    out: Path, drafts: list[Draft], triplets: list[Draft], settings: dict[str, Any], usage: Counter[str], *warnings: str
) -> None:
    """Write and print the summary. A draft that is kept may have given several triplets."""
    credits = [shortcut_credit(triplet.responses) for triplet in triplets]
    summary: dict[str, Any] = {
        "format": FORMAT,
        "rows_in": len(drafts),
        "rows_out": len(triplets),
        **{split: sum(triplet.split == split for triplet in triplets) for split in SPLITS},
        "sources": Counter(triplet.source for triplet in triplets),
        "dropped": dict(_write_dropped(out, drafts).most_common()),
        "usage": {"calls": 0, "prompt_tokens": 0, "completion_tokens": 0, **usage},
        "text_only_rules": {rule: fmean(credit[rule] for credit in credits) for rule in RULES},
        "settings": settings,
    }
    summary["warnings"] = [*warnings, *_warnings(summary, triplets)]
    write_json(out / "summary.json", summary)
    samples = random.Random(0).sample(triplets, min(SAMPLES, len(triplets)))
    with atomic_write(out / "samples.html") as file:
        file.write(render("builders/samples.html", summary=summary, samples=samples, edits=_edits, data_uri=data_uri))

    print("{rows_in} rows in, {rows_out} out: {train} to train on, {validation} to validate".format(**summary))
    for reason, count in summary["dropped"].items():
        print(f"{count:>8} dropped: {reason}")
    if usage["calls"]:
        print("{calls} calls, {prompt_tokens} prompt and {completion_tokens} completion tokens".format_map(usage))
    rules = ", ".join(f"{rule} {share:.2f}" for rule, share in summary["text_only_rules"].items())
    print(f"text-only rules find r_c (chance is 0.33): {rules}")
    for warning in summary["warnings"]:
        warn(warning)
    print(f"the data is in {out}. Look through {out / 'samples.html'} before you train on it")


def no_triplets_error(out: Path, drafts: list[Draft], problem: str) -> UserError:
    firsts = {d.dropped.reason: f"{d.where} {d.dropped.detail}" for d in reversed(drafts) if d.dropped}
    counts = _write_dropped(out, drafts).most_common(5)
    reasons = "".join(f"\n  {count} rows: {reason}. The first: {firsts[reason]}" for reason, count in counts)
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


def _warnings(summary: dict[str, Any], triplets: list[Draft]) -> Iterator[str]:
    rows = len(triplets)
    settings = summary["settings"]
    for rule, share in summary["text_only_rules"].items():
        if share - CHANCE > max(0.1, 2.5 * math.sqrt(CHANCE * (1 - CHANCE) / rows)):
            yield f'the rule "{rule}" finds r_c in {share:.0%} of rows with no image, so a judge can learn it too'
    if answer_only := sum(changes_only_its_answer(*triplet.responses[:2]) for triplet in triplets):
        yield f"in {answer_only} rows r_p changes only its final answer, so its own text gives it away"
    if FAILED in summary["dropped"]:
        yield f"{summary['dropped'][FAILED]} calls failed: dropped.jsonl says why, and a rerun retries only those"
    if rows < (settings.get("count") or 0):
        yield f"the source gave {rows} rows of the {settings['count']} that were asked for"
    if settings["validation_share"] != 0 and not summary["validation"]:
        yield "the validation split is empty, as there are too few different images"


def _write_dropped(out: Path, drafts: list[Draft]) -> Counter[str]:
    """List the dropped rows, and count them by their reasons."""
    rows = [{"where": d.where, "reason": d.dropped.reason, "detail": d.dropped.detail} for d in drafts if d.dropped]
    if ranks.is_main():
        with atomic_write(out / "dropped.jsonl") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return Counter(row["reason"] for row in rows)


def _edits(before: str, after: str) -> Iterator[tuple[bool, str]]:
    """Yield the pieces of `after`, each with whether it is new."""
    old, new = (re.findall(r"[A-Za-z0-9]+|\s+|.", text) for text in (before, after))
    for change, _, _, start, end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if end > start:
            yield change != "equal", "".join(new[start:end])

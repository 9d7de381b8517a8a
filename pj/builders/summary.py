"""A build's folder: its check before the build, and summary.json, dropped.jsonl and samples.html after it."""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean
from typing import Any

import Levenshtein

from pj.builders.draft import Draft
from pj.data.files import SUFFIXES
from pj.data.pages import data_uri, render
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.outputs import require_replaceable
from pj.runtime.storage import atomic_write, read_stored, write_json

FORMAT = 1
BUILDER = "a data builder"  # the command that the splits' records name
SPLITS = ("train", "validation")
WORD = re.compile(r"[A-Za-z0-9]+|\S")  # other scripts may have no spaces, so each of their characters is a word
CHANCE = 1 / 3
RULES = ("longest", "shortest", "most like the others", "least like the others")  # shortcuts that a judge could learn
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
    rules = {rule: fmean(credit[rule] for credit in credits) for rule in RULES}
    margin = max(0.1, 2.5 * math.sqrt(CHANCE * (1 - CHANCE) / len(triplets)))
    summary: dict[str, Any] = {
        "format": FORMAT,
        "rows_in": len(drafts),
        "rows_out": len(triplets),
        **{split: sum(triplet.split == split for triplet in triplets) for split in SPLITS},
        "sources": Counter(triplet.source for triplet in triplets),
        "dropped": _write_dropped(out, drafts),
        "usage": {"calls": 0, "prompt_tokens": 0, "completion_tokens": 0, **usage},
        "text_only_rules": rules,
        "settings": settings,
        "warnings": [*warnings],
    }
    for rule, share in rules.items():
        if share - CHANCE > margin:
            warning = f'the rule "{rule}" finds r_c in {share:.0%} of rows with no image, so a judge can learn it too'
            summary["warnings"].append(warning)
    if settings["validation_share"] != 0 and not summary["validation"]:
        summary["warnings"].append("the validation split is empty, as there are too few different images")
    write_json(out / "summary.json", summary)
    samples = random.Random(0).sample(triplets, min(SAMPLES, len(triplets)))
    with atomic_write(out / "samples.html") as file:
        file.write(render("builders/samples.html", summary=summary, samples=samples, edits=_edits, data_uri=data_uri))

    print("{rows_in} rows in, {rows_out} out: {train} to train on, {validation} to validate".format(**summary))
    for reason, count in summary["dropped"].items():
        print(f"{count:>8} dropped: {reason}")
    if usage:
        print("{calls} calls, {prompt_tokens} prompt and {completion_tokens} completion tokens".format_map(usage))
    for warning in summary["warnings"]:
        warn(warning)
    print(f"the data is in {out}. Look through {out / 'samples.html'} before you train on it")


def no_triplets_error(out: Path, drafts: list[Draft], problem: str) -> UserError:
    firsts = {d.dropped.reason: f"{d.where} {d.dropped.detail}" for d in reversed(drafts) if d.dropped}
    counts = _write_dropped(out, drafts).items()
    reasons = "".join(f"\n  {count} rows: {reason}. The first: {firsts[reason]}" for reason, count in counts)
    return UserError(f"{problem}. See {out / 'dropped.jsonl'} and docs/building.md{reasons}")


def shortcut_credit(responses: Sequence[str]) -> dict[str, float]:
    """Give each rule's chance of picking the first response, if ties are broken at random."""
    words = [WORD.findall(response) for response in responses]
    lengths = [float(len(response)) for response in responses]
    similarity = [round(sum(Levenshtein.ratio(one, other) for other in words), 9) for one in words]
    picks = [(values, pick(values)) for values in (lengths, similarity) for pick in (max, min)]  # in RULES' order
    return {rule: (values[0] == best) / values.count(best) for rule, (values, best) in zip(RULES, picks, strict=True)}


def _write_dropped(out: Path, drafts: list[Draft]) -> dict[str, int]:
    """List the dropped rows, and count them by their reasons."""
    rows = [{"where": d.where, "reason": d.dropped.reason, "detail": d.dropped.detail} for d in drafts if d.dropped]
    if ranks.is_main():
        with atomic_write(out / "dropped.jsonl") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return dict(Counter(row["reason"] for row in rows).most_common())


def _edits(before: str, after: str) -> list[tuple[bool, str]]:
    """Split `after` into pieces, each with whether it is new."""
    old, new = (re.findall(r"[A-Za-z0-9]+|\s+|.", text) for text in (before, after))
    changes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [(change != "equal", "".join(new[start:end])) for change, _, _, start, end in changes if end > start]

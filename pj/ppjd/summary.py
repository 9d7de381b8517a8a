"""What a build did: summary.json, dropped.jsonl, samples.html and a few lines for the terminal."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from pj.errors import UserError
from pj.pages import data_uri, write_page
from pj.ppjd import shortcuts
from pj.ppjd.draft import Draft
from pj.ppjd.generate import FAILED
from pj.ppjd.store import FORMAT, SPLITS, Store
from pj.storage import whole_file, write_json

SAMPLES = 20


class Summary:
    def __init__(self) -> None:
        self.splits: Counter[str] = Counter(dict.fromkeys(SPLITS, 0))
        self.sources: Counter[str] = Counter()
        self.credit = dict.fromkeys(shortcuts.RULES, 0.0)
        self.only_the_answer = 0
        self.samples: list[Draft] = []

    def watching(self, drafts: Iterable[tuple[str, Draft]]) -> Iterator[tuple[str, Draft]]:
        """Passes the rows on, and counts them as they go."""
        rng = random.Random(0)
        for number, (split, draft) in enumerate(drafts):
            self.splits[split] += 1
            self.sources[draft.source] += 1
            self.credit = {rule: self.credit[rule] + own for rule, own in shortcuts.credit(draft.responses).items()}
            if (slot := number if number < SAMPLES else rng.randint(0, number)) < SAMPLES:  # an even sample of all
                self.samples[slot : slot + 1] = [draft]
            self.only_the_answer += shortcuts.changes_only_its_answer(*draft.responses[:2])
            yield split, draft
        if not self.splits["train"]:
            raise UserError(
                "all the images look like those held out, which leaves none to train on: see --validation_share"
            )

    def write(self, out: Path, store: Store, usage: Counter[str], settings: dict[str, Any]) -> dict[str, Any]:
        rows, dropped = self.splits.total(), {reason: count for reason, count, _ in store.reasons()}
        rules = {rule: credit / rows for rule, credit in self.credit.items()}
        summary = {
            "format": FORMAT,
            "rows_in": rows + sum(dropped.values()),
            "rows_out": rows,
            **self.splits,
            "sources": self.sources,
            "dropped": dropped,
            "usage": {"calls": 0, "prompt_tokens": 0, "completion_tokens": 0, **usage},
            "text_only_rules": rules,
            "warnings": list(self._warnings(rules, dropped, settings)),
            "settings": settings,
        }
        write_dropped(out, store)
        write_json(out / "summary.json", summary)
        context = {"summary": summary, "samples": self.samples, "edits": edits, "data_uri": data_uri}
        write_page(out / "samples.html", "ppjd/samples.html", **context)
        return summary

    def _warnings(self, rules: dict[str, float], dropped: dict[str, int], settings: dict[str, Any]) -> Iterator[str]:
        rows = self.splits.total()
        for rule, share in rules.items():
            if shortcuts.is_well_above_chance(share, rows):
                yield f'the rule "{rule}" finds r_c in {share:.0%} of rows with no image, so a judge can learn it too'
        if self.only_the_answer:
            yield f"in {self.only_the_answer} rows r_p changes only its final answer, so its own text gives it away"
        if FAILED in dropped:
            yield f"{dropped[FAILED]} calls failed: dropped.jsonl says why, and the same command tries only those again"
        if rows < (settings["count"] or 0):
            yield f"the source gave {rows} rows of the {settings['count']} that were asked for"
        if settings["validation_share"] and not self.splits["validation"]:
            yield "validation.parquet is empty, as there are too few different images"
        elif self.splits["validation"] > max(20, 3 * settings["validation_share"] * rows):
            yield "validation has far more rows than its share, as many rows show the same images"


def write_dropped(out: Path, store: Store) -> None:
    with whole_file(out / "dropped.jsonl") as file:
        file.writelines(json.dumps(row) + "\n" for row in store.dropped())


def as_text(summary: dict[str, Any]) -> str:
    lines = ["{rows_in} rows in, {rows_out} out: {train} to train on, {validation} to validate".format(**summary)]
    lines += [f"{count:>8} dropped: {reason}" for reason, count in summary["dropped"].items()]
    lines.append(
        "{calls} calls, {prompt_tokens} prompt and {completion_tokens} completion tokens".format(**summary["usage"])
    )
    rules = ", ".join(f"{rule} {share:.2f}" for rule, share in summary["text_only_rules"].items())
    lines.append(f"text-only rules find r_c (chance is 0.33): {rules}")
    return "\n".join([*lines, *(f"warning: {warning}" for warning in summary["warnings"])])


def edits(before: str, after: str) -> Iterator[tuple[bool, str]]:
    """The pieces of `after`, each with whether it is new."""
    old, new = (re.findall(r"[A-Za-z0-9]+|\s+|.", text) for text in (before, after))
    for change, _, _, start, end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if end > start:
            yield change != "equal", "".join(new[start:end])

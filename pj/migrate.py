"""The formats that earlier releases stored. Each function takes what was stored, and returns it in today's form.

Everything stored has a `format` number. Today's are 1 for run folders, results, built data and bench results;
2 for saved replies; 3 for judge.json and verdicts; 4 for judgments; and 6 for checkpoints.

What a row below says of one format also holds for the formats before it.

run folder 1    config.json may call the SFT keys warmup_*, and the built-in rewards by their functions' names.
                The earliest has no sft_labels, and its rollouts no `number`. Validation's verdicts may lack `rows`
checkpoint 1    also holds frozen weights, and records no best step
           2    has no pool.json
           3    has no digests.json
           4    may hold its step's metrics, as `unlogged`, where they had waited for the validation
           5    has hashes of the cases as they were then read, which can't be compared with today's
judge.json 1    has no `verdict_format` and no `responses`. The earliest has no `best`
           2    has no `template`, and has those hashes in `best` and `sft_inputs`
judgments  1    holds one judge, on the perception benchmark, with two lines for each case
           2    has no `confidence`
           3    has no `systems` and no `label`, and the audit's have no `target`
verdicts   1    has no `shown`, so it lacks the order of the responses and any embedded images
           2    may hold a person's correction in the judge's own `ranking` or `winner`
replies    1    has no `logprobs`
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def run_config(stored: Record) -> Record:
    return {"sft_labels": False} | {key.replace("warmup_", "sft_"): value for key, value in stored.items()}


def reward_name(stored: str, reward: object) -> str:
    """If the run's `reward` is a built-in one, it may have been stored under its function's name."""
    return str(reward) if stored == f"{reward}_reward" else stored


def numbered_rollouts(lines: Iterable[Record]) -> Iterator[Record]:
    """Leave out the rollouts that can't be traced to their cases."""
    return (line for line in lines if "number" in line)


def progress(stored: Record) -> Record:
    """Complete a checkpoint's progress.json."""
    completed = {"inputs": {}, "has_pool": stored["format"] >= 3, "has_digests": stored["format"] >= 4} | stored
    if stored["format"] >= 6:
        return completed
    return completed | {"inputs": _weights_only(completed["inputs"]), "best": _best(stored.get("best"))}


def judge(stored: Record) -> Record:
    if stored["format"] >= 3:
        return stored
    return stored | {"best": _best(stored.get("best")), "sft_inputs": _weights_only(stored.get("sft_inputs") or {})}


def _weights_only(fingerprints: Record) -> Record:
    return {name: value for name, value in fingerprints.items() if "weights" in name}


def _best(record: Record | None) -> Record:
    return {"metric": "val/reward"} | record if record else {}


def metrics_log(lines: list[Record], progress: Record) -> list[Record]:
    """Complete metrics.jsonl, up to a checkpoint's step, with the metrics that only the checkpoint holds."""
    if progress.get("unlogged") is None or any(line["step"] == progress["step"] for line in lines):
        return lines
    return [*lines, {"step": progress["step"], **progress["unlogged"]}]


def judgment(row: Record, line_number: int, path: Path) -> Record:
    if row["format"] > 1:
        return row
    probe = "blind" if row.get("blind") else "seen"
    return row | {"judge": path.absolute().parent.name, "seed": 0, "probe": probe, "row": line_number // 2}


def verdict_line(line: Record, shown: Record, edited: str) -> Record | None:
    """Make the label of a verdict whose `ranking` or `winner` was edited, unless the row has a label of its own."""
    return line | {"row_ranking": line.get("row_ranking") or edited} if shown.get("format", 1) <= 2 else None


def averaged_order(votes: Any) -> list[int] | None:
    """Find the order of the vote that a verdict quotes, which is the first that parsed."""
    orders = (vote["order"] for vote in votes if vote["scores"]) if isinstance(votes, list) else iter(())
    return next(orders, None)


def verdict_order(scores_as_shown: Sequence[float], scores_by_row: Sequence[float]) -> list[int] | None:
    """Recover the order in which a verdict's responses were shown. Equal or averaged scores leave it unknown."""
    if len(set(scores_by_row)) < len(scores_by_row) or sorted(scores_as_shown) != sorted(scores_by_row):
        return None
    return [scores_by_row.index(score) for score in scores_as_shown]

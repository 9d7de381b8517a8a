"""Build triplets for training: a correct response, one that misreads the image, and one that also reasons badly.

python data/ppjd.py --source MMPR-v1.2 --endpoint URL --model NAME --exclude mllm-judge --out data/ppjd
python data/ppjd.py --source answers.jsonl --model Qwen/Qwen3-VL-8B-Instruct --out data/mine
python data/ppjd.py --source released_output.jsonl --out data/converted

Run the same command again to resume. docs/building.md has the layouts of a source, and the checks.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pj.inference.judge import Judge
from pj.ppjd import checks
from pj.ppjd.draft import Draft, Seen, Store, apply, undropped
from pj.ppjd.duplicates import excluded_images
from pj.ppjd.generate import Generator
from pj.ppjd.sources import is_mmpr, read_drafts
from pj.ppjd.splits import check_overwrite, write_splits
from pj.ppjd.summary import no_triplets_error, write_summary
from pj.runtime import ranks
from pj.runtime.errors import UserError
from pj.runtime.storage import lock_folder, require_writable
from pj.scripts.flags import (
    add_model_flags,
    command,
    fraction,
    judge_options,
    non_negative_int,
    positive_int,
    share,
    temperature,
)

BATCH = 512  # rows in memory at once
PAPER_COUNT = 3000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--source", required=True, help="an MMPR v1.2 folder, or a file of rows")
    add("--out", type=Path, default=Path("data/ppjd"))
    add("--images", type=Path, metavar="FOLDER", help="where a file's image paths start (default: beside it)")
    add(
        "--count",
        type=positive_int,
        help=f"stop at this many triplets (default: {PAPER_COUNT} from MMPR, otherwise all)",
    )
    add("--exclude", nargs="+", action="extend", default=[], metavar="BENCH", help="leave out these benchmarks' images")
    add("--validation_share", type=fraction, default=0.05, help="of the images (default: 0.05)")
    add("--max_edit", type=share, default=0.35, help="the share of its words in which r_p may differ (default: 0.35)")
    patience = "stop if this many rows fail for one reason before any passes (0: never)"
    add("--patience", type=non_negative_int, default=50, help=patience)
    add("--seed", type=non_negative_int, default=0)
    generator = parser.add_argument_group("the generator")
    generator.add_argument("--model", help="a folder, a hub name, or with --endpoint a model's name")
    generator.add_argument("--paraphrase_with", nargs="+", action="extend", default=[], metavar="MODEL[@URL]")
    generator.add_argument("--temperature", type=temperature, default=0.7, help="of the rewrites (default: 0.7)")
    add_model_flags(parser, generator)
    arguments = parser.parse_args()
    if not arguments.model and (arguments.paraphrase_with or arguments.endpoint):
        parser.error("--endpoint and --paraphrase_with need --model")
    arguments.count = arguments.count or (PAPER_COUNT if is_mmpr(arguments.source) else None)
    return arguments


def load_generator(arguments: argparse.Namespace) -> Generator | None:
    def load_model(name: str, **overrides: Any) -> Judge:
        return Judge(name, replies=arguments.out / "replies", **judge_options(arguments) | overrides)

    if not arguments.model:
        return None
    paraphrasers = []
    for entry in arguments.paraphrase_with:
        name, at, rest = entry.partition("@http")
        paraphrasers.append(load_model(name, endpoint=f"http{rest}") if at else load_model(name))
    return Generator(load_model(arguments.model), paraphrasers, arguments.temperature, arguments.seed)


def make_triplets(drafts: list[Draft], generator: Generator | None, max_edit: float) -> None:
    """Rows that come with their rewrites, from the released pipeline, only need checking."""
    if unwritten := [draft for draft in undropped(drafts) if len(draft.responses) == 1]:
        if generator is None:
            raise UserError(f"{unwritten[0].where} needs a generator to write its flawed responses: give --model")
        generator.inspect(unwritten)
        generator.rewrite(unwritten)
    apply(partial(checks.check_triplet, max_edit=max_edit), drafts)
    if generator:
        generator.confirm(drafts)
        generator.paraphrase(drafts)


def fill(store: Store, source: Iterator[Draft], generator: Generator | None, arguments: argparse.Namespace) -> int:
    """Process the source into the store, batch by batch. Returns the number of triplets kept."""
    excluded, seen = {name: excluded_images(name) for name in arguments.exclude}, Seen()
    read = kept = 0
    while drafts := list(islice(source, batch_size(kept, arguments))):
        apply(checks.check_response, drafts)
        apply(partial(checks.check_images, excluded=excluded), drafts)
        apply(partial(checks.check_is_new, seen=seen), drafts)
        make_triplets(drafts, generator, arguments.max_edit)
        for draft in drafts:
            store.add(draft)
        read, kept = read + len(drafts), kept + len(undropped(drafts))
        ranks.print0(f"{read} rows read, {kept} kept")
        if not kept and 0 < arguments.patience <= (count := store.reasons()[0][1]):
            problem = (
                f"{arguments.source}: {count} rows failed for the same reason, and none has passed (see --patience)"
            )
            raise no_triplets_error(arguments.out, store, problem, "building")
    return kept


def batch_size(kept: int, arguments: argparse.Namespace) -> int:
    """Small until a row has passed, and never more than is still needed, so that no call is wasted."""
    trial = BATCH if kept else arguments.patience or BATCH
    return min(BATCH, trial, arguments.count - kept if arguments.count else BATCH)


def recorded_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "source model paraphrase_with count exclude validation_share max_edit temperature seed"
    paraphrasers = [entry.partition("?")[0] for entry in arguments.paraphrase_with]  # a URL's query may hold a key
    return {name: getattr(arguments, name) for name in names.split()} | {"paraphrase_with": paraphrasers}


def build(arguments: argparse.Namespace) -> None:
    out: Path = arguments.out
    require_writable(out)
    check_overwrite(out, arguments.source)
    if Path(arguments.source).expanduser().resolve() in [path.resolve() for path in [out, *out.glob("*.parquet")]]:
        raise UserError(f"--out {out} would overwrite the source: name another folder")
    with lock_folder(str(out)):
        store, generator = Store(), load_generator(arguments)
        if not fill(store, read_drafts(arguments.source, arguments.images, arguments.seed), generator, arguments):
            raise no_triplets_error(out, store, f"{arguments.source}: no row gave a triplet", "building")
        if ranks.is_main():
            write_splits(out, store, arguments.validation_share)
            write_summary(out, store, generator.usage if generator else Counter(), recorded_settings(arguments))


def main() -> None:
    with command():
        build(parse_arguments())


if __name__ == "__main__":
    main()

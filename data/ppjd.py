"""Build triplets for training: a correct response, one that misreads the image, and one that also reasons badly.

python data/ppjd.py --source MMPR-v1.2 --endpoint URL --model NAME --out data/ppjd
python data/ppjd.py --source answers.jsonl --model Qwen/Qwen3-VL-8B-Instruct --out data/mine

Run the same command again to resume. docs/building.md has the layouts of a source, and the checks.
"""

import argparse
from collections import Counter
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pj.builders.draft import Draft, apply, kept
from pj.builders.duplicates import MAX_HELD_OUT, hold_out
from pj.builders.ppjd.checks import check_triplet, screen
from pj.builders.ppjd.generate import FAILED, Generator
from pj.builders.ppjd.sources import excluded_images, is_mmpr, read_drafts
from pj.builders.summary import BUILDER, FORMAT, SPLITS, check_out, no_triplets_error, write_summary
from pj.images import file_content
from pj.inference.judge import Judge
from pj.runtime import ranks
from pj.runtime.errors import UserError
from pj.runtime.outputs import output_file
from pj.runtime.settings import Count, HeldOutShare, Natural, Share, Temperature, flag_of
from pj.runtime.storage import lock_folder
from pj.scripts.flags import add_model_flags, command, judge_options, new_parser

PAPER_COUNT = 3000
BATCH = 512  # rows that go through the steps together
ROW_GROUP = 64  # rows whose images are in memory at once, as they are written
MARK = "perception_judge_format"  # the key in the files' metadata
SCHEMA = pa.schema(
    {
        "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),
        **dict.fromkeys(["id", "question", "ranking", "answer", "source", "origin", "generator"], pa.string()),
        **dict.fromkeys(["responses", "facts", "changed_facts", "paraphrased_by"], pa.list_(pa.string())),
        "labelled": pa.string(),
    },
    metadata={MARK: str(FORMAT)},
)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument
    add("--source", required=True, help="an MMPR v1.2 folder, or a file of rows")
    add("--out", type=Path, default=Path("data/ppjd"))
    add("--images", type=Path, metavar="FOLDER", help="where a file's image paths start (default: beside it)")
    add("--count", type=flag_of(Count), help=f"triplets to make (default: {PAPER_COUNT} from MMPR, otherwise all)")
    add("--exclude", **many, metavar="BENCH", help="leave out these benchmarks' images, or `none`")
    add("--validation_share", type=flag_of(HeldOutShare), default=0.05, help="of the images")
    add("--max_edit", type=flag_of(Share), default=0.35, help="the share of its words in which r_p may differ")
    add("--patience", type=flag_of(Natural), default=50, help="stop if so many rows fail alike before any passes")
    add("--seed", type=flag_of(Natural), default=0)
    generator = parser.add_argument_group("the generator")
    generator.add_argument("--model", help="a folder, a hub name, or with --endpoint a model's name")
    generator.add_argument("--paraphrase_with", **many, metavar="MODEL[@URL]")
    generator.add_argument("--temperature", type=flag_of(Temperature), default=0.7, help="of the rewrites")
    add_model_flags(parser, generator)
    flags = parser.parse_args()
    if not flags.model and (flags.paraphrase_with or flags.endpoint):
        parser.error("--endpoint and --paraphrase_with need --model")
    flags.count = flags.count or (PAPER_COUNT if is_mmpr(flags.source) else None)
    if "none" in flags.exclude:
        flags.exclude.remove("none")
    elif is_mmpr(flags.source) and not any(name.startswith("mllm-judge") for name in flags.exclude):
        flags.exclude.append("mllm-judge")  # as the paper does, since MMPR holds some of that benchmark's images
    return flags


def load_generator(flags: argparse.Namespace) -> Generator:
    options: dict[str, Any] = judge_options(flags)
    options |= {"replies": flags.out / "replies", "check_replies": False}  # any model's will do
    paraphrasers = []
    for name, at, rest in (entry.partition("@http") for entry in flags.paraphrase_with):
        is_elsewhere = at and f"http{rest}" != flags.endpoint  # the key is only for --endpoint
        server: dict[str, Any] = {"endpoint": f"http{rest}", "api_key": ""} if is_elsewhere else {}
        paraphrasers.append(Judge(name, **options | server))
    return Generator(Judge(flags.model, **options), paraphrasers, flags.temperature, flags.seed)


def make_triplets(flags: argparse.Namespace, generator: Generator | None) -> list[Draft]:
    excluded = {name: excluded_images(name) for name in flags.exclude}
    rows = read_drafts(flags.source, flags.images, flags.seed)
    drafts: list[Draft] = []
    seen: set[tuple[str, str]] = set()
    failures: Counter[str] = Counter()  # by reason
    made = 0
    while batch := list(islice(rows, batch_size(flags, made))):
        apply(screen, batch, excluded, seen)
        write_and_check(batch, generator, flags.max_edit)
        drafts += batch
        made += len(kept(batch))
        ranks.print0(f"{len(drafts)} rows read, {made} kept")
        failures.update(draft.dropped.reason for draft in batch if draft.dropped)
        if not made and 0 < flags.patience <= max(failures.values()):
            raise no_triplets_error(flags.out, drafts, f"{flags.source}: too many rows fail alike (see --patience)")
    if not made:
        raise no_triplets_error(flags.out, drafts, f"{flags.source}: no row has given a triplet")
    return drafts


def batch_size(flags: argparse.Namespace, made: int) -> int:
    """Take few rows until one has passed, and never more than are still needed, so that no call is wasted."""
    size = min(BATCH, flags.patience) if flags.patience and not made else BATCH
    return min(size, flags.count - made) if flags.count else size


def write_and_check(batch: list[Draft], generator: Generator | None, max_edit: float) -> None:
    unwritten = [draft for draft in kept(batch) if len(draft.responses) == 1]  # the paper's come with rewrites
    if generator:
        generator.inspect(unwritten)
        generator.rewrite(unwritten)
    elif unwritten:
        raise UserError(f"{unwritten[0].where} needs a generator to write its flawed responses: give --model")
    apply(check_triplet, batch, max_edit)
    if generator:
        generator.confirm(batch)
        for index in range(3):  # r_c too, so that style doesn't reveal the ranking
            generator.paraphrase(batch, index)


def write_splits(out: Path, drafts: list[Draft], validation_share: float) -> None:
    """Both files are written in full before either replaces an older one."""
    by_subject = {draft.subject: draft for draft in kept(drafts)}
    wanted = max(1, round(validation_share * len(by_subject))) if validation_share else 0
    subjects = sorted(by_subject)[: min(wanted, MAX_HELD_OUT, len(by_subject) - 1)]  # hashes, so a random sample
    hold_out(drafts, [by_subject[subject] for subject in subjects])
    if not any(draft.split == "train" for draft in kept(drafts)):
        raise UserError("copies of the validation images leave none to train on: lower --validation_share")
    with ExitStack() as files:
        for split in SPLITS:
            rows = (as_row(draft) for draft in kept(drafts) if draft.split == split)
            file = files.enter_context(output_file(out / f"{split}.parquet", BUILDER, "wb"))
            with pq.ParquetWriter(file, SCHEMA) as writer:
                while group := list(islice(rows, ROW_GROUP)):
                    writer.write_table(pa.Table.from_pylist(group, SCHEMA))


def as_row(draft: Draft) -> dict[str, Any]:
    images = [{"bytes": file_content(image), "path": getattr(image, "name", None)} for image in draft.images]
    row = {"images": images, "ranking": "ABC", "origin": Path(draft.where).name, "labelled": "model-labelled"}
    return vars(draft) | row | {"answer": draft.answer or None}


def summarize(flags: argparse.Namespace, drafts: list[Draft], usage: Counter[str]) -> None:
    names = ("source", "model", "count", "exclude", "validation_share", "max_edit", "temperature", "seed")
    settings = {name: getattr(flags, name) for name in names}
    settings["paraphrase_with"] = [entry.partition("?")[0] for entry in flags.paraphrase_with]  # a query may hold a key
    failed = sum(draft.dropped.reason == FAILED for draft in drafts if draft.dropped)
    warnings = [f"{failed} calls failed: dropped.jsonl says why, and a rerun retries only those"] if failed else []
    write_summary(flags.out, drafts, kept(drafts), settings, usage, *warnings)


def main() -> None:
    with command():
        flags = parse_arguments()
        check_out(flags.out, Path(flags.source).expanduser(), ".parquet", MARK)
        with lock_folder(flags.out):
            generator = load_generator(flags) if flags.model else None
            drafts = make_triplets(flags, generator)
            if ranks.is_main():
                write_splits(flags.out, drafts, flags.validation_share)
                summarize(flags, drafts, generator.usage() if generator else Counter())


if __name__ == "__main__":
    main()

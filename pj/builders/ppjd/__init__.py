"""Build triplets as the paper built PPJD: a generator writes two flawed versions of each correct response."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pj.builders.draft import Draft, Seen, Store, apply, undropped
from pj.builders.duplicates import check_images, excluded_images
from pj.builders.ppjd.checks import check_is_new, check_response, check_triplet
from pj.builders.ppjd.generate import Generator
from pj.builders.ppjd.parquet import is_ours, write_splits
from pj.builders.ppjd.sources import is_mmpr, read_drafts
from pj.builders.splits import check_out
from pj.builders.summary import no_triplets_error, write_summary
from pj.inference.judge import Judge
from pj.runtime import ranks
from pj.runtime.errors import UserError
from pj.runtime.storage import lock_folder

BATCH = 512  # rows in memory at once
PAPER_COUNT = 3000


def build(
    source: str | Path,
    out: str | Path = "data/ppjd",
    images: Path | None = None,
    count: int | None = None,
    exclude: Sequence[str] = (),
    validation_share: float = 0.05,
    max_edit: float = 0.35,
    patience: int = 50,
    seed: int = 0,
    model: str | None = None,
    paraphrase_with: Sequence[str] = (),
    temperature: float = 0.7,
    **model_options: Any,
) -> None:
    """Write the triplets to `out`. The arguments are data/ppjd.py's flags; `model_options` go to each pj.Judge."""
    source = str(source)
    out = Path(out)
    count = count or (PAPER_COUNT if is_mmpr(source) else None)
    if not model and (paraphrase_with or model_options.get("endpoint")):
        raise UserError("--endpoint and --paraphrase_with need --model")
    check_out(out, source, is_ours)
    if Path(source).expanduser().resolve() in [path.resolve() for path in [out, *out.glob("*.parquet")]]:
        raise UserError(f"--out {out} would overwrite the source: name another folder")

    with lock_folder(str(out)):
        generator = None
        if model:
            model_options["replies"] = out / "replies"
            paraphrasers = [_load_paraphraser(entry, model_options) for entry in paraphrase_with]
            generator = Generator(Judge(model, **model_options), paraphrasers, temperature, seed)
        excluded = {name: excluded_images(name) for name in exclude}
        rows = read_drafts(source, images, seed)
        store = Store()
        seen = Seen()
        read = kept = 0
        while drafts := list(islice(rows, _batch_size(kept, count, patience))):
            apply(check_response, drafts)
            apply(check_images, drafts, excluded)
            apply(check_is_new, drafts, seen)
            _make_triplets(drafts, generator, max_edit)
            store.add(drafts)
            read += len(drafts)
            kept += len(undropped(drafts))
            ranks.print0(f"{read} rows read, {kept} kept")
            failures = 0 if kept else store.reasons()[0][1]  # for the most common reason
            if 0 < patience <= failures:
                problem = f"{source}: {failures} rows failed for the same reason, and none has passed (see --patience)"
                raise no_triplets_error(out, store, problem)
        if not kept:
            raise no_triplets_error(out, store, f"{source}: no row gave a triplet")

        if ranks.is_main():
            check_out(out, source, is_ours)  # again, since a build can take hours
            write_splits(out, store, validation_share)
            names = [entry.partition("?")[0] for entry in paraphrase_with]  # a URL's query may hold a key
            settings = {
                "source": source,
                "model": model,
                "paraphrase_with": names,
                "count": count,
                "exclude": exclude,
                "validation_share": validation_share,
                "max_edit": max_edit,
                "temperature": temperature,
                "seed": seed,
            }
            write_summary(out, store, generator.usage if generator else Counter(), settings)


def _load_paraphraser(entry: str, options: dict[str, Any]) -> Judge:
    """Load MODEL, or MODEL@URL from a server of its own."""
    name, at, rest = entry.partition("@http")
    return Judge(name, **(options | {"endpoint": f"http{rest}"} if at else options))


def _batch_size(kept: int, count: int | None, patience: int) -> int:
    """Take few rows until one has passed, and never more than are still needed, so that no call is wasted."""
    size = min(BATCH, patience) if patience and not kept else BATCH
    return min(size, count - kept) if count else size


def _make_triplets(drafts: list[Draft], generator: Generator | None, max_edit: float) -> None:
    unwritten = [draft for draft in undropped(drafts) if len(draft.responses) == 1]
    if unwritten:  # the released pipeline's rows come with their rewrites
        if generator is None:
            raise UserError(f"{unwritten[0].where} needs a generator to write its flawed responses: give --model")
        generator.inspect(unwritten)
        generator.rewrite(unwritten)
    apply(check_triplet, drafts, max_edit)
    if generator:
        generator.confirm(drafts)
        generator.paraphrase(drafts)

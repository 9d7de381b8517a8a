"""Rows are split by image, so that no image or near-duplicate is in both the training and the validation file."""

from collections.abc import Callable
from pathlib import Path

from pj.builders.draft import Draft
from pj.builders.duplicates import NearDuplicates, fingerprint
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.outputs import require_replaceable
from pj.runtime.storage import read_stored, require_writable

FORMAT = 1
BUILDER = "a data builder"  # the writer that the splits' records name
SPLITS = ("train", "validation")
MAX_VALIDATION_IMAGES = 1000  # every row is compared with all of them


def check_out(out: Path, source: str | Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuse a folder that can't be written, or holds files that aren't as this builder left them for this source."""
    require_writable(out)
    if (out / "summary.json").exists():
        built_from = read_stored(out / "summary.json", FORMAT).get("settings", {}).get("source", "")
        if Path(built_from).resolve() != Path(source).resolve():
            raise UserError(f"{out} was built from {built_from}: choose another --out, or delete its summary.json")
    for split in SPLITS:
        for path in out.glob(f"{split}.*"):
            if path.suffix not in (".partial", ".old") and not (path.is_file() and is_ours(path)):
                raise UserError(f"{path} was not built by this command: move it, or choose another --out")
            require_replaceable(path, BUILDER, is_ours=lambda path: True)


def choose_split(draft: Draft, held_out: NearDuplicates) -> str:
    """Name the draft's split. A draft with images on both sides is dropped."""
    is_held_out = [fingerprint(image) in held_out for image in draft.images]
    if any(is_held_out) and not all(is_held_out):
        draft.dropped = UnusableRow("only some of its images are held out for validation")
    return "validation" if all(is_held_out) else "train"

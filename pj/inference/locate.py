"""What a --ckpt stands for: a run folder, a model folder, a LoRA adapter or a hub name."""

import hashlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pj import checkpoint, ranks
from pj.adapters import Adapter, is_adapter
from pj.errors import UserError
from pj.run import is_run_folder, read_run_config
from pj.weights import SMALL_FILES, StoredWeights, model_folder, read_judge_file


def find(ckpt: str) -> tuple[Path, dict[str, Any]]:
    """The model's or adapter's own folder, and its run's config if it has a run."""
    folder = model_folder(ckpt)
    if is_run_folder(folder):
        folder = _final(folder)
    return folder, run_config(folder)


def run_config(folder: Path) -> dict[str, Any]:
    """Of the run that the folder is, or holds an export of. Empty for any other."""
    runs = filter(is_run_folder, [folder, *folder.absolute().parents[:2]])
    return next(map(read_run_config, runs), {})


def names_an_adapter(ckpt: str) -> bool:
    return is_adapter(find(ckpt)[0])


def locate(ckpt: str, base: str | None = None, base_adapter: str | None = None) -> tuple[StoredWeights, dict[str, Any]]:
    """Its weights, and its run's config."""
    folder, run = find(ckpt)
    if not is_adapter(folder):
        if base or base_adapter:
            raise UserError(f"{ckpt} is a whole model, and --base and --base_adapter are for a LoRA adapter")
        return StoredWeights(folder), run
    base = base or Adapter(folder, ckpt).base
    if not base:
        raise UserError(f"{ckpt} is a LoRA adapter that doesn't name its base: give --base")
    try:
        model_folder(base)
    except UserError as error:
        raise UserError(f"the base of {ckpt} was not found, so give another with --base. {error}") from None
    return StoredWeights(base, [base_adapter, ckpt] if base_adapter else [ckpt]), run


def describe_served(folder: str) -> tuple[dict[str, Any], dict[str, Any], str]:
    """For a model that is served from this folder: its judge.json, its run's config, and a digest of its weights."""
    found, run = find(folder)
    return read_judge_file(found), run, content_digest([found])


def content_digest(folders: Sequence[Path]) -> str:
    """Of every byte, since a few small updates may leave any sample of the weights as it was. The ranks share it."""
    patterns = [*SMALL_FILES, "*.safetensors"]
    files = [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
    with ThreadPoolExecutor(4) as pool:
        mine = list(pool.map(_numbered_digest, ranks.my_share(list(enumerate(files)))))
    return hashlib.sha256(repr(sorted(ranks.gather(mine))).encode()).hexdigest()


def _numbered_digest(numbered: tuple[int, Path]) -> tuple[int, str]:
    with numbered[1].open("rb") as file:
        return numbered[0], hashlib.file_digest(file, "sha256").hexdigest()


def _final(run: Path) -> Path:
    if not (run / "final").exists():
        raise UserError(f"{run}: this run has no final/ yet. Run its training command again to finish it")
    step = read_judge_file(run / "final").get("step", 0)
    checkpoints = checkpoint.saved_in(run / "checkpoints")
    if checkpoints and checkpoint.read_progress(checkpoints[-1])["step"] > step:
        print(f"warning: {run} has trained on, unfinished, since its final/ of step {step}", file=sys.stderr)
    return run / "final"

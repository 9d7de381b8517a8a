"""The state that a run resumes from: each rank's shards of the trained weights and of Adam's moments."""

import shutil
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from pj import ranks
from pj.errors import UserError, first_line
from pj.storage import not_written, read_stored, whole_folder, write_json

FORMAT = 2  # format 1 also held the frozen weights, and knew no best step or unfinished validation


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def saved_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-" + "[0-9]" * 8))


def save(checkpoint: Path, policy: nn.Module, optimizer: Optimizer, progress: dict[str, Any]) -> None:
    with whole_folder(checkpoint) as partial:
        try:
            dcp.save(_state(policy, optimizer), checkpoint_id=partial)
        except dcp.CheckpointException as error:
            raise not_written(checkpoint, _cause(error)) from None
        write_progress(partial, progress)


def load(checkpoint: Path, policy: nn.Module, optimizer: Optimizer | None = None) -> None:
    try:
        dcp.load(_state(policy, optimizer), checkpoint_id=checkpoint)
    except dcp.CheckpointException as error:
        raise UserError(
            f"{checkpoint} can't be loaded ({first_line(_cause(error))}). Move it away to resume from the one before"
        ) from None


def write_progress(checkpoint: Path, progress: dict[str, Any]) -> None:
    if ranks.is_main():
        write_json(checkpoint / "progress.json", {"format": FORMAT, **progress})


def read_progress(checkpoint: Path) -> dict[str, Any]:
    return read_stored(checkpoint / "progress.json", FORMAT)


def prune(folder: Path, last: int, best_step: int | None) -> None:
    """Keep the last few and the best, and nothing that a killed run left half written."""
    if not ranks.is_main():
        return
    for old in saved_in(folder)[:-last]:
        if best_step is None or old != path_for(folder, best_step):
            old.rename(folder / f".{old.name}.old")  # first, so that a kill can't leave half of it under its name
    for leftover in folder.glob(".step-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _state(policy: nn.Module, optimizer: Optimizer | None) -> dict[str, Any]:
    """Views of the live tensors, so loading fills them in place."""
    trained = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    moments = {name: optimizer.state[parameter] for name, parameter in trained.items()} if optimizer else {}
    state: dict[str, Any] = {"model": {name: parameter.detach() for name, parameter in trained.items()}}
    return state | ({"optimizer": {"state": moments}} if moments else {})


def _cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]

"""The state that a run resumes from: each rank's shards of the weights and of Adam's moments."""

import shutil
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

from pj import ranks
from pj.errors import UserError
from pj.storage import read_stored, whole_folder, write_json

FORMAT = 1
KEPT = 2


def saved_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-*"))


def save(folder: Path, policy: nn.Module, optimizer: Optimizer, progress: dict[str, Any]) -> None:
    with whole_folder(folder / f"step-{progress['step']:08}") as partial:
        weights, moments = get_state_dict(policy, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=partial)
        if ranks.is_main():
            write_json(partial / "progress.json", {"format": FORMAT, **progress})
    if ranks.is_main():
        for old in saved_in(folder)[:-KEPT]:
            shutil.rmtree(old)


def read_progress(checkpoint: Path) -> dict[str, Any]:
    return read_stored(checkpoint / "progress.json", FORMAT)


def load(checkpoint: Path, policy: nn.Module, optimizer: Optimizer) -> None:
    weights, moments = get_state_dict(policy, optimizer)
    try:
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=checkpoint)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise UserError(
            f"{checkpoint} can't be loaded ({cause!r}). Move it away to resume from the one before"
        ) from None
    set_state_dict(policy, optimizer, model_state_dict=weights, optim_state_dict=moments)

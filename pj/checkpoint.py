"""The state that a run resumes from: each rank's shards of the trained weights and of Adam's moments."""

import io
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from pj import ranks
from pj.errors import UserError, first_line
from pj.storage import not_written, read_stored, whole_folder, write_json

FORMAT = 2  # format 1 also held the frozen weights, and knew no best step or unfinished validation
INDEX_PARTS = {  # all that torch's pickled index of a checkpoint may name, besides dtypes
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # its place in Python 3.13
}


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
    """Runs no code of the checkpoint's, which torch's own reader and planner would."""
    try:
        dcp.load(_state(policy, optimizer), storage_reader=_Reader(checkpoint), planner=_TensorsOnly())
    except dcp.CheckpointException as error:
        raise _not_loaded(checkpoint, _cause(error)) from None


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


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"its .metadata names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint)
        try:  # now, as torch would log a traceback for a failure in read_metadata
            self.index = _IndexUnpickler(io.BytesIO((checkpoint / ".metadata").read_bytes())).load()
        except Exception as error:  # a damaged pickle can raise anything
            raise _not_loaded(checkpoint, error) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.index


class _TensorsOnly(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        raise ValueError(f"its {read_item.dest_index.fqn} is no tensor but a pickle, which could run code")


def _not_loaded(checkpoint: Path, cause: BaseException) -> UserError:
    return UserError(f"{checkpoint} can't be loaded ({first_line(cause)}). Move it away to resume from the one before")


def _cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]

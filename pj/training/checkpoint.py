"""A checkpoint to resume from: each rank's shards of the trained weights and of Adam's moments."""

import io
import json
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line
from pj.runtime.run_folder import CHECKPOINT_FORMAT, checkpoints_in, read_progress
from pj.runtime.storage import atomic_folder, atomic_write, file_digests, read_stored, write_error, write_json
from pj.samples import Sample
from pj.training.pool import Carried, Pool

SAFE_GLOBALS = {  # the only globals, besides dtypes, that a checkpoint's pickled .metadata may load
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # its module in Python 3.13
}
DIGESTS = "digests.json"
POOL = "pool.json"  # the groups in flight, and how many have been skipped


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def save(checkpoint: Path, policy: nn.Module, optimizer: Optimizer, progress: dict[str, Any], pool: Pool) -> None:
    with atomic_folder(checkpoint) as partial:
        try:
            dcp.save(_state(policy, optimizer), checkpoint_id=partial)
        except dcp.CheckpointException as error:
            raise write_error(checkpoint, _cause(error)) from None
        if ranks.is_main():
            groups = [group._asdict() | {"samples": list(map(_stored, group.samples))} for group in pool.carried]
            with atomic_write(partial / POOL) as file:
                json.dump({"format": CHECKPOINT_FORMAT, "carried": groups, "skipped": pool.skipped}, file)
            write_json(partial / "progress.json", {"format": CHECKPOINT_FORMAT, "has_digests": True, **progress})
        ranks.barrier()
        digests = _digests(partial)
        if ranks.is_main():
            write_json(partial / DIGESTS, {"format": CHECKPOINT_FORMAT, "sha256": digests})


def _digests(checkpoint: Path) -> dict[str, str]:
    """Hash the files that never change. Rank 0 lists them, as a network disk may show each node another list."""
    listed = sorted(file.name for pattern in ("*.distcp", ".metadata", POOL) for file in checkpoint.glob(pattern))
    names = ranks.all_gather([listed])[0]
    return dict(zip(names, file_digests([checkpoint / name for name in names]), strict=True))


def _verify(checkpoint: Path) -> None:
    if not read_progress(checkpoint)["has_digests"]:
        return
    saved = read_stored(checkpoint / DIGESTS, CHECKPOINT_FORMAT)["sha256"]
    found = _digests(checkpoint)
    for name, digest in saved.items():
        if found.get(name) != digest:
            raise _load_error(checkpoint, ValueError(f"its {name} is missing, or has changed since it was saved"))


def _stored(sample: Sample) -> dict[str, Any]:
    return {"tokens": sample.tokens, "logprobs": sample.logprobs, "finished": sample.finished}


def read_pool(checkpoint: Path) -> Pool:
    if not read_progress(checkpoint)["has_pool"]:
        return Pool()
    stored = read_stored(checkpoint / POOL, CHECKPOINT_FORMAT)
    groups = [group | {"samples": [Sample(**sample) for sample in group["samples"]]} for group in stored["carried"]]
    return Pool([Carried(**group) for group in groups], stored["skipped"])


def load(checkpoint: Path, policy: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Load in place. Unlike torch's default reader and planner, this never runs code from the checkpoint."""
    _verify(checkpoint)
    try:
        dcp.load(_state(policy, optimizer), storage_reader=_Reader(checkpoint), planner=_TensorsOnly())
    except dcp.CheckpointException as error:
        raise _load_error(checkpoint, _cause(error)) from None


def prune(folder: Path, last: int, best_step: int | None) -> None:
    """Keep the `last` newest checkpoints and the best one. Delete the rest, and any partial ones."""
    if not ranks.is_main():
        return
    for old in checkpoints_in(folder)[:-last]:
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


class _SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in SAFE_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its .metadata names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint)
        try:  # now, as torch would log a traceback for a failure in read_metadata
            self.index = _SafeUnpickler(io.BytesIO((checkpoint / ".metadata").read_bytes())).load()
        except Exception as error:  # a damaged pickle can raise anything
            raise _load_error(checkpoint, error) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.index


class _TensorsOnly(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        raise ValueError(f"its {read_item.dest_index.fqn} is a pickle instead of a tensor, which could run code")


def _load_error(checkpoint: Path, cause: BaseException) -> UserError:
    earlier = [path.name for path in checkpoints_in(checkpoint.parent) if path < checkpoint]
    then = f"resume from {earlier[-1]}" if earlier else "begin again, as there is no earlier one"
    return UserError(f"{checkpoint} can't be loaded ({first_line(cause)}). Move it away to {then}")


def _cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]

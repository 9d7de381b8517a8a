"""Ranks and collectives, and the seeds that make a run's result independent of the world size.

Plain `python` is a world of one rank, so there is a single code path.
"""

import hashlib
import os
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

T = TypeVar("T")


def distributed() -> Any:
    """torch.distributed if it is initialized, else None. Not imported here: a judge on a server needs no torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_initialized() else None


def rank() -> int:
    return dist.get_rank() if (dist := distributed()) else 0


def world_size() -> int:
    return dist.get_world_size() if (dist := distributed()) else 1


def is_main() -> bool:
    return rank() == 0


def node() -> int:
    """This node's id, which is its first rank."""
    return rank() - int(os.environ.get("LOCAL_RANK", 0)) if distributed() else 0


def print0(message: str) -> None:
    if is_main():
        with suppress(OSError):  # Ctrl-C ends a `| tee` first, and the run still has to save
            print(message, flush=True)


def shard(items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: world_size()]


def all_gather(items: list[T], among: "ProcessGroup | None" = None) -> list[T]:
    """Every rank's items, on every rank, in rank order."""
    if world_size() == 1:
        return items
    lists: list[Any] = [None] * distributed().get_world_size(among)
    distributed().all_gather_object(lists, items, among)
    return [item for part in lists for item in part]


def once_per_node(work: Callable[[], T]) -> T:
    """Local rank 0 calls `work`, and the node's other ranks get its result. Every rank must call this."""
    results: list[Any] = all_gather([work() if rank() == node() else None])
    return results[node()]


def all_mean(values: "Tensor") -> float:
    """The mean of all elements on all ranks, or 0 if there are none."""
    totals, counts = zip(*all_gather([(values.sum().item(), values.numel())]), strict=True)
    return sum(totals) / max(1, sum(counts))


def barrier() -> None:
    all_gather([])


def seed_for(*key: int | str) -> int:
    """Every random choice is seeded by a key that names its purpose, so none depends on rank, batch or resume.

    The key is hashed because neighbouring seeds are not independent in every sampler.
    """
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


def permutation(length: int, *key: int | str) -> list[int]:
    return random.Random(seed_for(*key)).sample(range(length), length)

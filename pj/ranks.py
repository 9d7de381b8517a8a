"""The processes of a run. Plain `python` is a world of one rank, so there is a single code path."""

import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pj.errors import UserError

T = TypeVar("T")

# Ranks wait for the slowest rollout, which can take hours. The watchdog, not this, notices a rank that has died.
TIMEOUT = timedelta(hours=24)


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def compute_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_available() else torch.float32


@contextmanager
def process_group() -> Iterator[None]:
    backend = "gloo"
    if torch.cuda.is_available():
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (gpus := torch.cuda.device_count()):
            raise UserError(f"there are more ranks than GPUs on this node: use --nproc_per_node {gpus}")
        torch.cuda.set_device(device())
        backend = "nccl"
    if int(os.environ.get("WORLD_SIZE", 1)) == int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one node needs no network
    if dist.is_torchelastic_launched() or "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend, timeout=TIMEOUT)
    else:
        dist.init_process_group(backend, timeout=TIMEOUT, store=dist.HashStore(), rank=0, world_size=1)
    yield
    time.sleep(0.1)  # gloo's threads abort the process if Python is gone before they have let go of the last tensors
    # Not after an error, when it would wait for ranks that are elsewhere. vLLM may have done it as it shut down.
    if dist.is_initialized():
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def node() -> int:
    """Known by its first rank."""
    return rank() - int(os.environ.get("LOCAL_RANK", 0)) if dist.is_initialized() else 0


def say(message: str) -> None:
    if is_main():
        with suppress(OSError):  # Ctrl-C ends a `| tee` first, and the run still has to save
            print(message, flush=True)


def my_share(items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: world_size()]


def gather(items: list[T], among: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's items, on every rank, in rank order."""
    if world_size() == 1:
        return items
    lists: list[Any] = [None] * dist.get_world_size(among)
    dist.all_gather_object(lists, items, among)
    return [item for part in lists for item in part]


def exchange(parcels: list[T]) -> list[T]:
    """Sends parcels[r] to rank r, and returns what each rank has sent to this one."""
    if world_size() == 1:
        return parcels
    pickled = [pickle.dumps(parcel) for parcel in parcels]
    sizes = gather([list(map(len, pickled))])  # by sender, then by receiver
    incoming = [row[rank()] for row in sizes]
    sent = torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8).to(device())
    dist.all_to_all_single(received := sent.new_empty(sum(incoming)), sent, incoming, sizes[rank()])
    return [pickle.loads(part.numpy().data) for part in received.cpu().split(incoming)]


def once_per_node(work: Callable[[], T]) -> T:
    """Every rank must call this. The first of each node does the work, and the others wait for its result."""
    results: list[Any] = gather([work() if rank() == node() else None])
    return results[node()]


def mean(values: torch.Tensor) -> float:
    """Over all the values of all the ranks."""
    totals, counts = zip(*gather([(values.sum().item(), values.numel())]), strict=True)
    return sum(totals) / sum(counts)


def barrier() -> None:
    gather([])

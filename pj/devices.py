"""This rank's device and precision, and the link between the ranks' devices."""

import ctypes
import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from pj import ranks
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


def trim_heap() -> None:
    """On a CPU, glibc sits on a pass's freed activations, in pieces that the next pass can't all use."""
    if not torch.cuda.is_available() and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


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


def exchange(parcels: list[T]) -> list[T]:
    """Sends parcels[r] to rank r, and returns what each rank has sent to this one."""
    if ranks.world_size() == 1:
        return parcels
    pickled = [pickle.dumps(parcel) for parcel in parcels]
    sizes = ranks.gather([list(map(len, pickled))])  # by sender, then by receiver
    incoming = [row[ranks.rank()] for row in sizes]
    sent = torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8).to(device())
    dist.all_to_all_single(received := sent.new_empty(sum(incoming)), sent, incoming, sizes[ranks.rank()])
    return [pickle.loads(part.numpy().data) for part in received.cpu().split(incoming)]

"""This rank's device: its precision, its link to the other ranks' devices, and the time that a step spends on it."""

import ctypes
import os
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from itertools import pairwise
from statistics import fmean
from typing import TypeVar

import torch
import torch.distributed as dist

from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line

T = TypeVar("T")

# Ranks wait for the slowest rollout, which can take hours. The watchdog, not this, notices a rank that has died.
TIMEOUT = timedelta(hours=24)
NEEDS_GPU_PARAMETERS = 3e9  # parameters, from which a model needs a GPU
FIRST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
shutdown_hooks = ExitStack()  # for what has process groups of its own, which must end before ours

# On recent GPUs SDPA may choose cuDNN, which plans anew for each shape, and ours change at every decoding pass.
torch.backends.cuda.enable_cudnn_sdp(False)

SAMPLING_PHASES = ("prepare", "vision", "generate", "reward", "idle")
UPDATE_PHASES = ("pack", "old", "reference", "update", "sync")

_laps: list[tuple[str, float]] = []  # each phase, and when it ended
_open_phases: list[str] = []


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def compute_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_available() else torch.float32


def gpu_count() -> int:
    """Of those that can be used: torch also counts GPUs whose driver is too old for it."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_no_gpu() -> str:
    """Every likely cause with its remedy, since mending one wouldn't be enough."""
    causes, driver, visible = [], _cuda_of_driver(), os.environ.get("CUDA_VISIBLE_DEVICES")
    needed = int((torch.version.cuda or "0").partition(".")[0])
    if not needed:
        causes.append(f"torch {torch.__version__} is a CPU build: pip install --force-reinstall -r requirements.txt")
    if driver is None:
        causes.append("there is no NVIDIA device or driver: check nvidia-smi, and give a container --gpus all")
    elif driver[0] < needed:
        newer = f"driver {FIRST_DRIVER[needed]} or later" if needed in FIRST_DRIVER else "a newer driver"
        causes.append(
            f"the NVIDIA driver is too old: it runs CUDA {driver[0]}.{driver[1]}, and this torch is built for "
            f"{torch.version.cuda}. Use {newer}, or builds of torch and vLLM for CUDA {driver[0]}"
        )
    if visible is not None and visible.strip() in ("", "-1"):
        causes.append(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU: unset it")
    among = "" if visible is None else f" among CUDA_VISIBLE_DEVICES={visible!r}"
    return ". Also, ".join(causes) or f"the NVIDIA driver offers no device that works{among}: check nvidia-smi"


def slow_cpu_warning(model: str) -> str:
    return f"warning: {model} will be very slow on the CPU. torch finds no GPU: {why_no_gpu()}"


def _cuda_of_driver() -> tuple[int, int] | None:
    """The newest CUDA version that the driver can run."""
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def load_flash_attn() -> Callable[..., torch.Tensor] | None:
    """Its variable-length kernel, if it is installed and works."""
    if not torch.cuda.is_available() or find_spec("flash_attn") is None:
        return None
    try:
        from flash_attn import flash_attn_varlen_func
    except (ImportError, OSError, RuntimeError) as error:  # as when it was built against another torch
        # vLLM does without a flash-attn that is absent, but dies of a broken one. This makes it look absent.
        sys.modules["flash_attn"] = None  # type: ignore[assignment]
        if int(os.environ.get("LOCAL_RANK", 0)) == 0:
            print(
                f"warning: flash-attn doesn't import ({first_line(error)}), so torch's own kernel is used. "
                "Build it again for this torch, or pip uninstall flash-attn",
                file=sys.stderr,
            )
        return None
    return flash_attn_varlen_func


def trim_heap() -> None:
    """On a CPU, glibc sits on a pass's freed activations, in pieces that the next pass can't all use."""
    if not torch.cuda.is_available() and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def process_group() -> Iterator[None]:
    backend = "gloo"
    if torch.cuda.is_available():
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (gpus := torch.cuda.device_count()):
            raise UserError(f"there are more ranks than GPUs on this node: give {gpus} as --nproc_per_node or --ranks")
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
    shutdown_hooks.close()
    # Not after an error, when it would wait for ranks that are elsewhere. vLLM may have done it as it shut down.
    if dist.is_initialized():
        dist.destroy_process_group()


def all_to_all(parcels: list[T]) -> list[T]:
    """Sends parcels[r] to rank r, and returns what each rank has sent to this one."""
    if ranks.world_size() == 1:
        return parcels
    pickled = [pickle.dumps(parcel) for parcel in parcels]
    sizes = ranks.all_gather([list(map(len, pickled))])  # by sender, then by receiver
    incoming = [row[ranks.rank()] for row in sizes]
    sent = torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8).to(device())
    dist.all_to_all_single(received := sent.new_empty(sum(incoming)), sent, incoming, sizes[ranks.rank()])
    return [pickle.loads(part.numpy().data) for part in received.cpu().split(incoming)]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # or a phase's kernels would count for the next
    return time.monotonic()


def start_timing() -> None:
    _laps[:] = [("", now())]


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """A block or a decorator. A nested phase's time is its own, and time between two phases counts for the later."""
    if _open_phases:
        _laps.append((_open_phases[-1], now()))
    _open_phases.append(phase)
    try:
        yield
    finally:
        _open_phases.pop()
    _laps.append((phase, now()))


def timing_metrics() -> dict[str, float]:
    """On the time since `start_timing`, as means over the ranks, which must all call this."""
    mine: dict[str, float] = defaultdict(float)
    for (_, began), (phase, ended) in pairwise(_laps):
        mine[phase] += ended - began
    everyones = ranks.all_gather([mine])
    seconds = {phase: fmean(times[phase] for times in everyones) for phase in SAMPLING_PHASES + UPDATE_PHASES}
    return {
        "seconds": sum(seconds.values()),
        "sample_seconds": sum(seconds[phase] for phase in SAMPLING_PHASES),
        **{f"{phase}_seconds": value for phase, value in seconds.items()},
        "idle_share": seconds["idle"] / sum(seconds.values()),
    }

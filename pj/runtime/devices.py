"""This rank's device and dtype, the process group, and timers for the phases of a step."""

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
from statistics import fmean
from typing import TypeVar

import torch
import torch.distributed as dist

from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line, warn

T = TypeVar("T")

# Ranks wait for the slowest rollout, which can take hours. Dead ranks are detected by the watchdog instead.
TIMEOUT = timedelta(hours=24)
NEEDS_GPU_PARAMETERS = 3e9  # a model this large needs a GPU
MIN_DRIVER = {12: 525, 13: 580}  # by CUDA major version
SAMPLING_PHASES = ("prepare", "vision", "generate", "reward", "idle")
UPDATE_PHASES = ("pack", "old", "reference", "update", "sync")

shutdown_hooks = ExitStack()  # closes vLLM's process groups, which must be destroyed before ours
_seconds: dict[str, float] = defaultdict(float)  # by phase

# On recent GPUs SDPA may choose cuDNN, which builds a plan for each new shape, and every decoding step has one.
torch.backends.cuda.enable_cudnn_sdp(False)


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def compute_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_available() else torch.float32


def gpu_count() -> int:
    """Count the usable GPUs. torch's own count includes those whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_no_gpu() -> str:
    """Describe each likely cause with its remedy, since there may be several to fix."""
    causes = []
    driver = _cuda_of_driver()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    needed = int((torch.version.cuda or "0").partition(".")[0])
    if not needed:
        causes.append(f"torch {torch.__version__} is a CPU build: pip install --force-reinstall -r requirements.txt")
    if driver is None:
        causes.append("there is no NVIDIA device or driver: check nvidia-smi, and give a container --gpus all")
    elif driver[0] < needed:
        newer = f"driver {MIN_DRIVER[needed]} or later" if needed in MIN_DRIVER else "a newer driver"
        causes.append(
            f"the NVIDIA driver is too old: it runs CUDA {driver[0]}.{driver[1]}, and this torch is built for "
            f"{torch.version.cuda}. Use {newer}, or builds of torch and vLLM for CUDA {driver[0]}"
        )
    if visible is not None and visible.strip() in ("", "-1"):
        causes.append(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU: unset it")
    among = "" if visible is None else f" among CUDA_VISIBLE_DEVICES={visible!r}"
    return ". Also, ".join(causes) or f"the NVIDIA driver offers no device that works{among}: check nvidia-smi"


def warn_if_too_large_for_cpu(model: str, parameters: int) -> None:
    if parameters >= NEEDS_GPU_PARAMETERS and not gpu_count():
        warn(f"{model} will be very slow on the CPU. torch finds no GPU: {why_no_gpu()}")


def _cuda_of_driver() -> tuple[int, int] | None:
    """The newest CUDA version that the driver can run."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def load_flash_attn() -> Callable[..., torch.Tensor] | None:
    """flash-attn's variable-length kernel, or None if the package is missing or broken."""
    if not torch.cuda.is_available() or find_spec("flash_attn") is None:
        return None
    try:
        from flash_attn import flash_attn_varlen_func
    except (ImportError, OSError, RuntimeError) as error:  # as when it was built against another torch
        # vLLM runs without flash-attn but crashes on a broken install, so make the package look absent.
        sys.modules["flash_attn"] = None  # type: ignore[assignment]
        warn(
            f"flash-attn doesn't import ({first_line(error)}), so torch's own kernel is used. "
            "Build it again for this torch, or pip uninstall flash-attn"
        )
        return None
    return flash_attn_varlen_func


def memory_per_rank() -> float:
    """This rank's share of the host's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def process_group() -> Iterator[None]:
    backend = "gloo"
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus:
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
    time.sleep(0.1)  # gloo's threads abort the process if Python exits before they release their last tensors
    shutdown_hooks.close()
    # Skipped after an error, when it would hang on the other ranks. vLLM's shutdown may have destroyed the group.
    if dist.is_initialized():
        dist.destroy_process_group()


def all_to_all(outgoing: list[T]) -> list[T]:
    """Sends outgoing[r] to rank r, and returns what each rank has sent to this one."""
    if ranks.world_size() == 1:
        return outgoing
    pickled = [pickle.dumps(item) for item in outgoing]
    sizes = ranks.all_gather([list(map(len, pickled))])  # by sender, then by receiver
    incoming = [row[ranks.rank()] for row in sizes]
    sent = torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8).to(device())
    received = sent.new_empty(sum(incoming))
    dist.all_to_all_single(received, sent, incoming, sizes[ranks.rank()])
    return [pickle.loads(part.numpy().data) for part in received.cpu().split(incoming)]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # or a phase's kernels would count for the next
    return time.monotonic()


def start_timing() -> None:
    _seconds.clear()
    _seconds["before the step"] = now()


def _untimed_seconds() -> float:
    """Read a clock that leaves out every phase that has ended."""
    return now() - sum(_seconds.values())


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """Time a block or a function, excluding nested phases."""
    began = _untimed_seconds()
    yield
    _seconds[phase] += _untimed_seconds() - began


def timing_metrics() -> dict[str, float]:
    """Seconds per phase since `start_timing`, averaged over the ranks. Every rank must call this."""
    _seconds["prepare"] += _untimed_seconds()  # the moments between phases
    by_rank = ranks.all_gather([_seconds])
    seconds = {phase: fmean(times[phase] for times in by_rank) for phase in SAMPLING_PHASES + UPDATE_PHASES}
    return {
        "seconds": sum(seconds.values()),
        "sample_seconds": sum(seconds[phase] for phase in SAMPLING_PHASES),
        **{f"{phase}_seconds": value for phase, value in seconds.items()},
        "idle_share": seconds["idle"] / sum(seconds.values()),
    }

"""sample.py and evaluate.py need no torchrun: they start a rank for each GPU themselves.

torchrun is avoided because it listens on every interface, and turns a short error into a traceback and exit status 1.
"""

import argparse
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from pj.runtime import HOME, ranks
from pj.runtime.run_folder import run_config_near

PR_SET_PDEATHSIG = 1


def ranks_to_start(arguments: argparse.Namespace, ckpts: list[str], is_one_case: bool = False) -> int:
    """Ranks for as many engines as fit on the GPUs, or for one engine if there is one case. 1 means no launch."""
    if arguments.endpoint or not ckpts or "WORLD_SIZE" in os.environ or ranks.distributed():
        return 1
    if arguments.ranks:
        return arguments.ranks
    from pj.runtime import devices  # only here, since importing torch takes seconds

    if (gpus := devices.gpu_count()) < 2:
        return 1
    from pj.engines.start import choose_engine

    tensor_parallel = 1
    if choose_engine(arguments.engine or "auto") == "vllm":
        trained_with = (run_config_near(Path(ckpt).expanduser()).get("tensor_parallel", 1) for ckpt in ckpts)
        requested = arguments.tensor_parallel or max(trained_with)
        tensor_parallel = max(n for n in range(1, gpus + 1) if requested % n == 0)
    return tensor_parallel if is_one_case else gpus - gpus % tensor_parallel


def launch(script: str, count: int) -> None:
    """Rerun this command on `count` ranks. If one fails, kill the others and exit with its status."""
    import torch.distributed as dist

    print(f"starting {count} ranks (--ranks sets how many)", file=sys.stderr, flush=True)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    defaults = {"NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // count))}
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared = defaults | dict(os.environ) | world | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
    command, processes = [sys.executable, str(HOME / script), *sys.argv[1:]], []
    try:
        for rank in range(count):
            env = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            processes.append(subprocess.Popen(command, env=env, preexec_fn=_die_with_parent))
        # The rendezvous store. It closes when garbage-collected, so keep a reference.
        _store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.1)
    finally:  # nothing is lost, as each reply was saved when it arrived
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
    for rank, status in enumerate(statuses):
        if status and status < 0:
            cause = f"{signal.Signals(-status).name}{', possibly out of memory' * (-status == signal.SIGKILL)}"
            print(f"rank {rank} was ended by {cause}: run the same command to resume", file=sys.stderr)
            sys.exit(128 - status)
        if status:
            sys.exit(status)


def _die_with_parent() -> None:
    """A rank ignores Ctrl-C, which the launcher reports once, and is killed when the launcher exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

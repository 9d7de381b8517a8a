"""sample.py and evaluate.py need no torchrun: they start a rank for each GPU themselves.

Not through torchrun, which listens on every interface, and turns a short error into a traceback and exit status 1.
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

from pj.runtime import ranks
from pj.scripts import HOME

PR_SET_PDEATHSIG = 1


def ranks_to_start(arguments: argparse.Namespace, ckpts: list[str], is_one_case: bool = False) -> int:
    """As many whole engines as the GPUs can hold, or for one case a single engine. 1 means this process itself."""
    if arguments.endpoint or not ckpts or "WORLD_SIZE" in os.environ or ranks.distributed():
        return 1
    if arguments.ranks:
        return arguments.ranks
    from pj.runtime import devices  # only here, since importing torch takes seconds

    if (gpus := devices.gpu_count()) < 2:
        return 1
    from pj.engines import choose_engine
    from pj.models.weights import run_config

    width = 1
    if choose_engine(arguments.engine or "auto") == "vllm":
        trained_with = (run_config(Path(ckpt).expanduser()).get("tensor_parallel", 1) for ckpt in ckpts)
        wanted = arguments.tensor_parallel or max(trained_with)
        width = max(n for n in range(1, gpus + 1) if wanted % n == 0)
    return width if is_one_case else gpus - gpus % width


def launch(script: str, count: int) -> None:
    """Runs this command again on `count` ranks. The first to fail ends the others, and gives the exit status."""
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
            own = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            processes.append(subprocess.Popen(command, env=own, preexec_fn=_follow_the_launcher))
        # The ranks meet in this store, for as long as a name holds it.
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
            cause = f"{signal.Signals(-status).name}{', perhaps for lack of memory' * (-status == signal.SIGKILL)}"
            print(f"rank {rank} was ended by {cause}: run the same command to go on", file=sys.stderr)
            sys.exit(128 - status)
        if status:
            sys.exit(status)


def _follow_the_launcher() -> None:
    """A rank leaves Ctrl-C to the launcher, which reports it once, and never outlives it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

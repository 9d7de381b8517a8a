"""Real ranks without torchrun's start-up: each is forked from one process that has already done the imports.

The test plays the launcher, and hosts the ranks' store on loopback. Unlike torchrun it never ends a rank for them.
CUDA doesn't survive a fork, so this is for the CPU only.
"""

import multiprocessing.forkserver
import os
import runpy
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support import ROOT, environment, launch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])
ENVIRONMENT = environment()  # as it is before any test has changed it


def _start_server():
    with patch.dict(os.environ, ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()


def _rank(arguments, variables, cwd, log):
    import preloaded  # noqa: F401  # the server passes over an ImportError in silence

    os.environ.update(variables)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


class Ranks:
    """Use it in a `with`, which kills what is still running."""

    def __init__(self, script, *arguments, ranks=1, nodes=1, cwd=ROOT):
        _start_server()
        listener = socket.create_server(("127.0.0.1", 0))
        port, per_node = listener.getsockname()[1], ranks // nodes
        self.store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": per_node, "GLOO_SOCKET_IFNAME": "lo"}
        self.processes = []
        for rank in range(ranks):
            own = {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank % per_node}).items()}
            command = [str(ROOT / script), *map(str, arguments)]
            self.processes.append(CONTEXT.Process(target=_rank, args=(command, own, cwd, self.log.name)))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def is_alive(self):
        return any(process.is_alive() for process in self.processes)

    def until(self, happened, seconds=600):
        deadline = time.monotonic() + seconds
        while not happened():
            assert (self.is_alive() or happened()) and time.monotonic() < deadline, self.output[-6000:]
            time.sleep(0.001)

    def wait(self, seconds=900):
        """Each rank's exit status."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        assert not self.is_alive(), f"a rank is left hanging:\n{self.output[-6000:]}"
        return [process.exitcode for process in self.processes]

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def run(script, *arguments, status=0, **options):
    """What the ranks printed, once all have ended with this status."""
    with Ranks(script, *arguments, **options) as ranks:
        assert set(ranks.wait()) == {status}, ranks.output[-6000:]
        return ranks.output


def call(function, *arguments):
    """Its result, from a process that has vLLM imported already."""
    _start_server()
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def launch_ranks(script, *arguments, ranks=1, status=0):
    """`run` on a CPU, and torchrun on GPUs."""
    if not torch.cuda.is_available():
        return run(script, *arguments, ranks=ranks, status=status)
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    return launch(script, *arguments, ranks=ranks, check=not status).stdout

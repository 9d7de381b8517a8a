"""A real `vllm serve`, on the CPU and on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from support import environment


@contextmanager
def vllm_serve(model, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 4096 --kv-cache-memory-bytes {2**30}"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags.split()]
    command += ["--enforce-eager", "--no-enable-chunked-prefill"]
    variables = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"HUMMING_DISABLE_PARALLEL_BUILD": "1", "VLLM_NO_USAGE_STATS": "1"}
    variables["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM would take an empty one for a GPU still to come, and use Triton
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment(**variables), stdout=file, stderr=file, process_group=0)
    try:
        deadline = time.monotonic() + 600
        while "startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()

"""The shipped recipes as users launch them: by hub names, on several nodes."""

import json
import socket
import subprocess
import sys
from collections import Counter

import pytest
from small_models import write_adapter
from stand_in_hub import serving
from support import ROOT, environment, launch, read_lines, write_ppjd


@pytest.mark.slow
def test_two_nodes_fetch_each_file_once_each_and_the_weights_last(models, tmp_path):
    """Two torchrun launchers, with a hub cache each."""
    repositories = {
        "Qwen/Qwen2.5-VL-32B-Instruct": models("qwen2.5"),
        "sungnyun/Flex-VL-32B-LoRA": write_adapter(models("qwen2.5"), tmp_path / "start", target_modules=["q_proj"]),
        "sjpark5800/PPJD_3k": write_ppjd(tmp_path / "ppjd", rows=8),
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
    flags = "--engine=torch --prompts_per_step=8 --prompts_per_update=8 --max_response_tokens=4"
    script = ["train.py", "configs/flex_32b.py", *flags.split(), f"--out_dir={tmp_path / 'run'}"]
    with serving(repositories) as (hub, sent):
        nodes = [
            subprocess.Popen(
                [sys.executable, *torchrun.split(), f"--node_rank={node}", *script],
                env=environment(**hub, HF_HUB_CACHE=str(tmp_path / f"cache{node}"), GLOO_SOCKET_IFNAME="lo"),
                cwd=ROOT,
            )
            for node in (0, 1)
        ]
        try:
            assert [node.wait(timeout=600) for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.terminate()
    assert set(Counter(sent).values()) == {2} and "sjpark5800/PPJD_3k/train.parquet" in sent
    is_weights = [name.endswith(".safetensors") for name in sent if "LoRA" not in name]
    assert is_weights == sorted(is_weights)
    assert 0 < read_lines(tmp_path / "run/metrics.jsonl")[1]["engine_gap"] < 1e-5
    adapter = json.loads((tmp_path / "run/final/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "Qwen/Qwen2.5-VL-32B-Instruct"


@pytest.mark.slow
def test_ranks_that_leave_right_after_a_collective_are_not_aborted():
    """Without the pause in process_group, about one rank in seven was. Only an ordinary exit shows it."""
    code = """
import os, socket, sys, torch
from pj.runtime import devices, ranks
sys.setswitchinterval(1)  # as if gloo's threads were starved
for _ in range(20):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "4"}
    for rank in range(4):
        if not os.fork():
            os.environ |= {"RANK": str(rank), "LOCAL_WORLD_SIZE": "4"}
            with devices.process_group():
                kept_as_by_fsdp = torch.distributed.group.WORLD
                ranks.barrier()
            sys.exit()
    assert [os.wait()[1] for _ in range(4)] == [0] * 4
"""
    launch("-c", code)

"""Will this run fit? Answered before any weights are fetched, with the settings to change if it won't."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pj import devices
from pj.config import Config
from pj.engines import choose_engine
from pj.errors import UserError
from pj.memory import GIB, Architecture, Machine, architecture, estimate
from pj.storage import free_bytes
from pj.weights import engine_widths, model_folder

PAPERS_MACHINE = Machine(ranks=8, memory=79 * GIB)  # what an 80 GB GPU has


def require_gpu(config: Config) -> None:
    """The recipes ask for vLLM so that they never fall back in silence. With a small model they may run on a CPU."""
    if config.engine == "vllm" and not torch.cuda.is_available() and _parameters(config) >= devices.GPU_SIZED:
        raise UserError(
            f"{config.model} needs a GPU, and torch finds none: {devices.why_no_gpu()}. "
            "Without a GPU, --dry_run plans this run, and the config `tiny` trains a small judge"
        )


def _parameters(config: Config) -> float:
    """With no download: a folder's are counted, and a hub model's are read off its name, as in Qwen3-VL-4B."""
    if ((folder := Path(config.model).expanduser()) / "config.json").exists():
        return architecture(folder, config).model.total
    named = None if folder.exists() else re.search(r"(?<![\w.])(\d+(\.\d+)?)B\b", folder.name, re.IGNORECASE)
    return float(named[1]) * 1e9 if named else 0


def plan_for_run(config: Config, folder: Path, engine: str) -> str:
    ranks, local_ranks = _launched_ranks(default=1)
    if torch.cuda.is_available():
        machine = Machine(ranks, torch.cuda.get_device_properties().total_memory)
    else:
        machine = Machine(ranks, _host_memory() / local_ranks, is_gpu=False)
    return _plan(config, folder, engine, machine, local_ranks)


def plan_for_dry_run(config: Config) -> str:
    """For a rank on each GPU here, or without one, for the paper's machine. What would stop the run is only noted."""
    ranks, local_ranks = _launched_ranks(default=devices.gpu_count() or PAPERS_MACHINE.ranks)
    memory = torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else PAPERS_MACHINE.memory
    lines = []
    if not torch.cuda.is_available():
        lines.append(f"there is no GPU here, so this plan is for GPUs like the paper's ({devices.why_no_gpu()})")
    try:
        engine = choose_engine(config.engine)
    except UserError as error:
        engine, lines = config.engine, [*lines, f"warning: {error}"]
    try:
        folder = model_folder(config.model, ["config.json"])
        return "\n".join([*lines, _plan(config, folder, engine, Machine(ranks, memory), local_ranks)])
    except UserError as error:
        return f"no memory estimate: {error}"


def _launched_ranks(default: int) -> tuple[int, int]:
    """In all, and on this node."""
    ranks = int(os.environ.get("WORLD_SIZE", default))
    return ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _plan(config: Config, folder: Path, engine: str, machine: Machine, local_ranks: int) -> str:
    if engine == "vllm":
        widths = engine_widths(folder, local_ranks)
    else:  # the torch engine never spans ranks
        widths, config = [1], replace(config, tensor_parallel=1)
    if config.tensor_parallel not in widths:
        raise UserError(
            f"tensor_parallel = {config.tensor_parallel} must divide both the ranks on a node ({local_ranks}) and the "
            f"model's attention heads. Use {' or '.join(map(str, widths))}, or another --nproc_per_node"
        )
    shape = architecture(folder, config)
    peak, longest = estimate(shape, config, machine), config.max_prompt_tokens + config.max_response_tokens
    kind, (total, trained) = "GPU" if machine.is_gpu else "rank", shape.model
    lines = [
        f"estimated peak memory per {kind}, on {machine.ranks} x {_gib(machine.memory)}, "
        f"training {trained / 1e6:,.1f}M of {total / 1e6:,.1f}M parameters:",
        f"  rollout {_gib(peak.rollout):>10}  of which the engine has {_gib(peak.engine)}; it needs "
        f"{_gib(peak.engine_minimum)} or more",
        f"  update  {_gib(peak.update):>10}  for {config.micro_batch_tokens:,} tokens, and {_gib(peak.longest_update)} "
        f"for the longest sample of {longest:,}",
    ]
    if not machine.is_gpu and total >= devices.GPU_SIZED:
        lines.append(devices.slow_on_cpu(config.model))
    if peak.excess(machine):
        lines.append(f"warning: this is unlikely to fit. {advice(folder, config, machine, widths)}")
    return "\n".join([*lines, *_disk_warning(shape, config, machine), *_shutdown_warning(shape)])


def advice(folder: Path, config: Config, machine: Machine, widths: list[int]) -> str:
    """Take each remedy that helps, until it fits. Then give back those that the later ones have made needless."""

    def excess(changes: dict[str, Any]) -> float:
        changed = replace(config, **changes)
        return estimate(architecture(folder, changed), changed, machine).excess(machine)

    chosen: dict[str, Any] = {}
    for _ in range(2):  # a remedy may help only once a later one is in place
        for remedy in _remedies(config, widths):
            if excess(chosen | remedy) < excess(chosen):
                chosen |= remedy
    if excess(chosen):
        return "No setting is enough: it needs more GPUs, or larger ones"
    for key in list(chosen):
        if not excess(without := {other: value for other, value in chosen.items() if other != key}):
            chosen = without
    flags = " ".join(f"--{key}={value}" for key, value in chosen.items())
    changes_result = chosen.keys() & {"lora_rank", "max_response_tokens"}
    return f"It should with {flags}{', which changes the result' if changes_result else ''}"


def _remedies(config: Config, widths: list[int]) -> Iterator[dict[str, Any]]:
    """Those that cost least come first, and those that change the result last."""
    yield {"activation_checkpointing": True}
    yield from ({"micro_batch_tokens": tokens} for tokens in (16384, 8192, 4096))
    yield from ({"engine_memory": share} for share in (0.5, 0.4, 0.6, 0.3, 0.7))
    yield from ({"tensor_parallel": width} for width in widths)
    yield {"offload_optimizer": True}
    yield {"offload_reference": True}
    yield {"lora_rank": config.lora_rank or 32}
    yield from ({"max_response_tokens": tokens} for tokens in (16384, 8192, 4096))


def _disk_warning(shape: Architecture, config: Config, machine: Machine) -> list[str]:
    """A new checkpoint is written before an old one is deleted."""
    has_best = config.val_data is not None
    checkpoints = (config.keep_checkpoints + has_best + 1) * shape.checkpoint_bytes
    needed = checkpoints + (1 + has_best + bool(config.warmup_steps)) * machine.itemsize * shape.model.total
    folder = Path(config.out_dir).expanduser().resolve()
    used = sum(file.stat().st_size for file in folder.rglob("*") if file.suffix in (".distcp", ".safetensors"))
    free = free_bytes(folder)
    if needed <= used + free:
        return []
    return [
        f"warning: checkpoints and exports can take {_gib(needed)}, and {config.out_dir} has room for "
        f"{_gib(used + free)}. Choose another out_dir, or lower keep_checkpoints"
    ]


def _shutdown_warning(shape: Architecture) -> list[str]:
    launcher = Path(f"/proc/{os.getppid()}/cmdline")
    if "TORCHELASTIC_RUN_ID" not in os.environ or shape.checkpoint_bytes < GIB or not launcher.exists():
        return []
    if "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ or re.search(b"--shutdown.timeout", launcher.read_bytes()):
        return []
    return [
        "warning: torchrun kills its ranks 30 seconds after a SIGTERM or Ctrl-C, which may be too soon for this run "
        "to save. Give torchrun --shutdown-timeout 1800"
    ]


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"

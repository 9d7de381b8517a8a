"""Engines sample from a copy of the policy. The trainer sends them its weights after every step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pj.runtime.errors import UserError

if TYPE_CHECKING:  # a judge on a server needs Sampling, but no torch
    from torch import Tensor

    from pj.models.prompt import Prompt, PromptEncoder
    from pj.models.weights import StoredWeights
    from pj.packing import Sample

CPU_CACHE_BYTES = 2**30  # the KV cache's size on a CPU


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    schema: str | None = None  # a JSON Schema for the reply, which vLLM and many servers enforce


class Job(NamedTuple):
    name: str  # comes back with the sample
    prompt: Prompt
    seed: int


class Engine(Protocol):
    encoder: PromptEncoder

    def generate(self, prompts: Sequence[Prompt], seeds: Sequence[list[int]], sampling: Sampling) -> list[list[Sample]]:
        """For each prompt, one sample per seed. Every rank must call this. Raises Stopped soon after a signal."""

    def stream(self, jobs: Iterator[Job], sampling: Sampling) -> Iterator[tuple[str, Sample]]:
        """Pull jobs lazily, and yield each sample as it ends. All ranks of one engine must pass the same jobs."""

    def sleep(self) -> None:
        """Give the memory to the trainer, weights included. Only `sync` may follow."""

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with these weights, and drop any cache computed with the old ones."""


def choose_engine(name: str) -> str:
    import torch

    if name not in ("auto", "vllm", "torch"):
        raise UserError(f"engine = {name!r}: expected 'auto', 'vllm' or 'torch'")
    installed = find_spec("vllm") is not None
    if name == "vllm" and not installed:
        raise UserError("engine = 'vllm', but vLLM is not installed: pip install vllm==0.33.0, or --engine=torch")
    if name == "auto":
        return "vllm" if installed and torch.cuda.is_available() else "torch"
    return name


def start_engine(
    name: str,
    weights: StoredWeights,
    encoder: PromptEncoder,
    max_length: int,
    max_images: int,
    memory: float,
    tensor_parallel: int = 1,
    will_sync: bool = False,
) -> Engine:
    """`max_length` and `max_images` bound one prompt with its sample; `memory` is the engine's share of the GPU.

    `will_sync` promises a sync before the first sample, which spares vLLM reading weights that would be replaced.
    """
    if choose_engine(name) == "vllm":
        from pj.engines.vllm_engine import VllmEngine

        return VllmEngine(weights, encoder, max_length, max_images, memory, tensor_parallel, will_sync)
    from pj.engines.torch_engine import TorchEngine

    return TorchEngine(weights, encoder, memory)

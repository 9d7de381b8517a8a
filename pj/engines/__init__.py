"""Engines sample from a copy of the policy. The trainer sends them its weights after every step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from pj.errors import UserError
from pj.packing import Sample
from pj.prompt import Codec, Prompt
from pj.weights import StoredWeights

CPU_CACHE_BYTES = 2**30  # for keys and values, where there is no GPU to take a share of


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0


class Engine(Protocol):
    def generate(self, prompts: Sequence[Prompt], seeds: Sequence[list[int]], sampling: Sampling) -> list[list[Sample]]:
        """For each prompt, one sample per seed. Every rank must call this. Raises Stopped soon after a signal."""

    def sleep(self) -> None:
        """Give the memory to the trainer, weights included. Only `sync` may follow."""

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with these weights, and forget all that was computed with the old ones."""


def choose_engine(name: str) -> str:
    installed = find_spec("vllm") is not None
    if name == "vllm" and not installed:
        raise UserError(
            "engine = 'vllm', but vLLM is not installed: pip install -r requirements.txt, or --engine=torch"
        )
    if name == "auto":
        return "vllm" if installed and torch.cuda.is_available() else "torch"
    return name


def start_engine(
    name: str,
    weights: StoredWeights,
    codec: Codec,
    max_length: int,
    max_images: int,
    memory: float,
    tensor_parallel: int = 1,
) -> Engine:
    """`max_length` and `max_images` bound one prompt with its sample; `memory` is the engine's share of the GPU."""
    if choose_engine(name) == "vllm":
        from pj.engines.vllm_engine import VllmEngine

        return VllmEngine(weights, codec, max_length, max_images, memory, tensor_parallel)
    from pj.engines.torch_engine import TorchEngine

    return TorchEngine(weights, codec, memory)

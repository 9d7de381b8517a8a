"""What both engines take and give. A judge on a server needs `Sampling` too, so torch is imported only for types."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from pj.models.prompt import PromptEncoder
    from pj.samples import Prompt, Sample

CPU_CACHE_BYTES = 2**30  # the KV cache's size on a CPU

# A sample is in a loop if it ends in one block of tokens, repeated so often and over so many tokens in all.
LOOP_REPEATS = 5
LOOP_TOKENS = 128
MAX_LOOP_PERIOD = 1024  # tokens
LOOP_CHECK_EVERY = 32  # tokens


@dataclass(frozen=True)
class EngineOptions:
    name: str = "auto"  # or "vllm" or "torch"
    memory: float = 0.5  # its share of the GPU
    tensor_parallel: int = 1  # this and the next three are for vLLM alone
    max_length: int = 4096  # of one prompt with its sample
    max_images: int = 1  # in one prompt
    will_sync: bool = False  # a sync comes before the first sample, so the engine needn't read the weights
    logprob_temperature: float = 1.0  # at which log-probs are reported, whatever temperature samples are drawn at
    vllm_args: dict[str, Any] | None = None  # the user's further arguments for vllm.LLM


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    stop_loops: bool = False
    schema: str | None = None  # a JSON Schema for the reply, which vLLM and many servers enforce
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place


@dataclass
class Job:
    """A sample for an engine to extend in place. It may have tokens already."""

    prompt: Prompt
    seed: int
    sampling: Sampling
    sample: Sample
    name: str = ""  # for the caller's own use
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # for each token, if `sampling` asks for them

    def note_alternatives(self, logprobs: Iterable[tuple[int, float]]) -> None:
        if self.sampling.top_logprobs:
            self.top_logprobs.append(dict(logprobs))

    def append(self, token: int, logprob: float, stop_tokens: set[int]) -> None:
        sample = self.sample
        sampling = self.sampling
        sample.tokens.append(token)
        sample.logprobs.append(logprob)
        sample.finished = token in stop_tokens or len(sample.tokens) >= sampling.max_tokens
        if sampling.stop_loops and len(sample.tokens) % LOOP_CHECK_EVERY == 0:
            sample.finished |= is_looping(sample.tokens)


def is_looping(tokens: list[int]) -> bool:
    for period in range(1, min(MAX_LOOP_PERIOD, len(tokens) // LOOP_REPEATS) + 1):
        if tokens[-1] == tokens[-1 - period]:  # a quick test, which most periods fail
            span = max(LOOP_TOKENS, LOOP_REPEATS * period)
            if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
                return True
    return False


class Engine(Protocol):
    encoder: PromptEncoder

    def decode(self, jobs: Sequence[Job], pausable: bool = False) -> Generator[list[Job], None, None]:
        """Run a decoding pass at each iteration, and yield the jobs that it finished. Every rank must call this.

        The jobs' sampling may differ only in max_tokens. If `pausable`, the caller may close the generator early,
        and unfinished samples keep their tokens so far. Raises Stopped soon after a signal.
        """

    def stream(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Pull jobs lazily, and yield each as it finishes. All ranks of one engine must pass the same jobs."""

    def sleep(self) -> None:
        """Give the memory to the trainer, weights included. Only `sync` may follow."""

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with these weights, and drop any cache computed with the old ones."""

    def clear_caches(self) -> None:
        """Drop what was kept from earlier prompts, so that they can't change how later ones are rounded."""

"""What training works on: a prompt's tokens, the samples that continue it, and the group that they form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
from PIL.Image import Image
from torch import Tensor

from pj.case import Case

Pixels = dict[str, Tensor]  # a vision tower's inputs; several images are concatenated along dimension 0


@dataclass(eq=False)  # prompts share a start only if they hold the very same object
class Start:
    """The first tokens of several prompts, with all of their images. A packed row holds them once."""

    length: int


@dataclass
class Prompt:
    tokens: list[int]  # with each image expanded into its tokens
    positions: Tensor  # [axes, len(tokens)]
    image_slots: list[int] = field(default_factory=list)  # which tokens stand for image features
    pixels: list[Pixels] = field(default_factory=list)  # per image
    images: list[Image] = field(default_factory=list)  # vLLM processes the images itself,
    unexpanded: list[int] = field(default_factory=list)  # so it takes one placeholder token for each
    features: list[Tensor] = field(default_factory=list)  # a frozen vision tower's output, which replaces the pixels
    start: Start | None = None  # what it has in common with its neighbours, such as its case's other orders

    @property
    def next_position(self) -> int:
        return int(self.positions.max()) + 1

    def positions_after(self, length: int) -> Tensor:
        """[axes, length] for text that continues the prompt."""
        return (self.next_position + torch.arange(length)).expand(len(self.positions), -1)

    def followed_by(self, tokens: list[int]) -> "Prompt":
        positions = torch.cat([self.positions, self.positions_after(len(tokens))], dim=1)
        return replace(self, tokens=self.tokens + tokens, positions=positions)


def share_start(prompts: Sequence[Prompt]) -> None:
    """Mark the tokens that these prompts begin with. They must have the same images."""
    first, *others = prompts
    columns = zip(*(prompt.tokens for prompt in prompts), strict=False)
    length = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    if not others or length <= max(first.image_slots, default=0):
        return
    first.start = Start(length)
    for prompt in others:
        prompt.start = first.start
        prompt.pixels = first.pixels  # one copy in memory
        prompt.images = first.images


@dataclass
class Sample:
    """One completion: what the judge writes after the prompt. max_response_tokens limits its length."""

    tokens: list[int]  # with the stop token, if it got that far
    logprobs: list[float]  # the engine's, before top-k and top-p, to compare with the trainer's
    finished: bool = False
    stale_tokens: int = 0  # with carry_over, how many of the first tokens came from older weights
    text: str = ""
    scores: Sequence[float] | None = None  # its verdict; None if the format is broken
    reward: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # of the reward, if the config's own function names them
    advantage: float = 0.0


@dataclass
class Group:
    """The samples of one prompt, which GRPO compares with each other."""

    prompt: Prompt
    samples: list[Sample] = field(default_factory=list)
    case: Case = field(default_factory=Case)
    index: int = 0  # its place among the groups that the step trains on, on all ranks
    number: int = 0  # its place in the whole run
    first_step: int = 0  # the step that began to sample it
    is_mixed: bool | None = None  # whether its rewards differ; None until it has them

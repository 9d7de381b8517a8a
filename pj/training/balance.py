"""Split an update's groups into micro-batches, balancing the load across ranks.

FSDP runs the ranks in lockstep: a pass lasts as long as its costliest batch. Samples differ tenfold in length, so the
rank that sampled a group need not be the one that trains on it. Costs are counted in tokens of a short text.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple, TypeVar

import torch

from pj.packing import Batch, by_start, pack
from pj.runtime import devices, ranks
from pj.samples import Group, Prompt

T = TypeVar("T")

KEYS_PER_TOKEN = 14_000  # attending to this many keys costs as much as the rest of a token's work, in Qwen3-VL-4B
PASS_COST = 1_000  # the fixed cost of gathering the weights
SIZE_SCALES = [0.9**n for n in range(24)]  # the batch sizes to try, as fractions of the largest
DUMMY_GROUP = Group(Prompt(tokens=[0, 0], positions=torch.arange(2)[None]))


class Piece(NamedTuple):
    """A prompt with some of its samples. A case's orders count as one prompt, so that they can share their start."""

    group: int
    samples: list[int]
    tokens: int
    cost: float


Lengths = tuple[int, list[int]]  # of a group's prompt and its samples
Pass = list[list[Piece]]  # a batch for each rank


@devices.timed("pack")
def micro_batches(groups: Sequence[Group], max_tokens: int) -> list[Batch]:
    """Every rank passes its own groups, and gets one batch per forward pass."""
    cases = by_start(groups)
    lengths = ranks.all_gather([_lengths(orders) for orders in cases])
    first = sum(ranks.all_gather([len(cases)])[: ranks.rank()])
    mine = dict(enumerate(cases, first))
    passes = plan(lengths, max_tokens, ranks.world_size())

    def my_groups(batch: list[Piece]) -> list[Group]:
        return [group for piece in batch if piece.group in mine for group in _cut(mine[piece.group], piece.samples)]

    outgoing = [[my_groups(batches[rank]) for batches in passes] for rank in range(ranks.world_size())]
    received = zip(*devices.all_to_all(outgoing), strict=True)  # by pass, then by sender
    # FSDP needs every rank in every pass, so a rank with no work runs a dummy batch with no targets.
    return [pack([group for part in parts for group in part] or [DUMMY_GROUP]) for parts in received]


def _lengths(orders: list[Group]) -> Lengths:
    start = orders[0].prompt.start
    repeated = (len(orders) - 1) * start.length if start else 0
    prompt = sum(len(group.prompt.tokens) for group in orders) - repeated
    return prompt, [len(sample.tokens) for group in orders for sample in group.samples]


def _cut(orders: list[Group], kept: list[int]) -> list[Group]:
    """The groups with only these samples, which are numbered on through all of them."""
    numbers = count()
    parts = [(group.prompt, [sample for sample in group.samples if next(numbers) in kept]) for group in orders]
    return [Group(replace(prompt, images=[]), samples) for prompt, samples in parts if samples]


def split_by_advantage(minibatches: list[list[Group]]) -> tuple[list[list[Group]], list[Group]]:
    """The minibatches without their groups of no advantage, and those groups. One stays, so that Adam still steps."""
    kept = [[g for g in groups if any(s.advantage for s in g.samples)] or groups[:1] for groups in minibatches]
    kept_ids = {id(group) for groups in kept for group in groups}
    return kept, [group for groups in minibatches for group in groups if id(group) not in kept_ids]


def plan(lengths: Sequence[Lengths], max_tokens: int, world: int) -> list[Pass]:
    """Smaller batches share the work more evenly, but repeat more prompts. Pick the fastest size."""
    largest = min(max_tokens, sum(prompt + sum(samples) for prompt, samples in lengths))
    scales = SIZE_SCALES if world > 1 else [1]
    return min((_schedule(lengths, largest * scale, world) for scale in scales), key=duration)


def duration(passes: list[Pass]) -> float:
    return sum(PASS_COST + max(map(_cost, batches)) for batches in passes)


def split(group: int, lengths: Lengths, max_tokens: float) -> list[Piece]:
    """A group too long for a batch repeats its prompt. One prompt with one sample is never cut, however long."""
    prompt, samples = lengths
    pieces = []
    for indices in _first_fit(range(len(samples)), samples.__getitem__, max_tokens - prompt):
        tokens = prompt + sum(samples[i] for i in indices)
        keys = prompt**2 / 2 + sum(samples[i] * (prompt + samples[i] / 2) for i in indices)
        pieces.append(Piece(group, sorted(indices), tokens, tokens + keys / KEYS_PER_TOKEN))
    return pieces


def _schedule(lengths: Sequence[Lengths], max_tokens: float, world: int) -> list[Pass]:
    pieces = [piece for group, sizes in enumerate(lengths) for piece in split(group, sizes, max_tokens)]
    batches = sorted(_first_fit(pieces, lambda piece: piece.tokens, max_tokens), key=_cost, reverse=True)
    batches += [[]] * (-len(batches) % world)
    return [batches[i : i + world] for i in range(0, len(batches), world)]  # batches of similar cost share a pass


def _first_fit(items: Iterable[T], size: Callable[[T], int], capacity: float) -> list[list[T]]:
    """Largest first, each into the first bin that has room."""
    bins: list[list[T]] = []
    for item in sorted(items, key=size, reverse=True):
        fitting = next((packed for packed in bins if sum(map(size, packed)) + size(item) <= capacity), None)
        if fitting is None:
            bins.append([item])
        else:
            fitting.append(item)
    return bins


def _cost(batch: list[Piece]) -> float:
    return sum(piece.cost for piece in batch)

"""Deal an update's groups into micro-batches, so that the ranks have equal work.

FSDP runs the ranks in lockstep: a pass lasts as long as its costliest batch. Samples differ tenfold in length, so the
rank that sampled a group need not be the one that trains on it. Costs are counted in tokens of a short text.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from pj.models.prompt import Prompt
from pj.packing import Batch, Group, pack
from pj.runtime import devices, ranks

T = TypeVar("T")

KEYS_PER_TOKEN = 14_000  # attending to so many keys costs as much as the rest of a token's work, in Qwen3-VL-4B
PASS_COST = 1_000  # gathering the weights, whatever the batch holds
SHRINKING = [0.9**n for n in range(24)]  # the batch sizes that are tried, as shares of the largest
DUMMY_GROUP = Group(Prompt(tokens=[0, 0], positions=torch.arange(2)[None]))


class Piece(NamedTuple):
    """A prompt with some of its samples."""

    group: int
    samples: list[int]
    tokens: int
    cost: float


Lengths = tuple[int, list[int]]  # of a group's prompt and its samples
Pass = list[list[Piece]]  # a batch for each rank


@devices.timed("pack")
def micro_batches(groups: Sequence[Group], max_tokens: int) -> list[Batch]:
    """Every rank brings its groups, and gets its batch for each pass."""
    lengths = ranks.all_gather([(len(g.prompt.tokens), [len(sample.tokens) for sample in g.samples]) for g in groups])
    first = sum(ranks.all_gather([len(groups)])[: ranks.rank()])
    mine, passes = dict(enumerate(groups, first)), plan(lengths, max_tokens, ranks.world_size())

    def cut(piece: Piece) -> Group:
        group = mine[piece.group]
        return Group(replace(group.prompt, images=[]), [group.samples[i] for i in piece.samples])

    parcels = [
        [[cut(piece) for piece in batches[rank] if piece.group in mine] for batches in passes]
        for rank in range(ranks.world_size())
    ]
    received = zip(*devices.all_to_all(parcels), strict=True)  # by pass, then by sender
    # FSDP needs every rank in every pass, so one that was dealt nothing runs a batch that predicts nothing.
    return [pack([group for part in parts for group in part] or [DUMMY_GROUP]) for parts in received]


def plan(lengths: Sequence[Lengths], max_tokens: int, world: int) -> list[Pass]:
    """Smaller batches share the work more evenly, but repeat more prompts. This takes the size that ends soonest."""
    largest = min(max_tokens, sum(prompt + sum(samples) for prompt, samples in lengths))
    return min((_deal(lengths, largest * share, world) for share in (SHRINKING if world > 1 else [1])), key=duration)


def duration(passes: list[Pass]) -> float:
    return sum(PASS_COST + max(map(_cost, batches)) for batches in passes)


def split(group: int, lengths: Lengths, max_tokens: float) -> list[Piece]:
    """A group too long for a batch repeats its prompt. One prompt with one sample is never cut, however long."""
    prompt, samples = lengths
    pieces = []
    for held in _first_fit(range(len(samples)), samples.__getitem__, max_tokens - prompt):
        tokens = prompt + sum(samples[i] for i in held)
        keys = prompt**2 / 2 + sum(samples[i] * (prompt + samples[i] / 2) for i in held)
        pieces.append(Piece(group, sorted(held), tokens, tokens + keys / KEYS_PER_TOKEN))
    return pieces


def _deal(lengths: Sequence[Lengths], max_tokens: float, world: int) -> list[Pass]:
    pieces = [piece for group, own in enumerate(lengths) for piece in split(group, own, max_tokens)]
    batches = sorted(_first_fit(pieces, lambda piece: piece.tokens, max_tokens), key=_cost, reverse=True)
    batches += [[]] * (-len(batches) % world)
    return [batches[i : i + world] for i in range(0, len(batches), world)]  # those of like cost share a pass


def _first_fit(items: Iterable[T], size: Callable[[T], int], capacity: float) -> list[list[T]]:
    """Largest first, each into the first bin that has room."""
    bins: list[list[T]] = []
    for item in sorted(items, key=size, reverse=True):
        fitting = next((held for held in bins if sum(map(size, held)) + size(item) <= capacity), None)
        if fitting is None:
            bins.append([item])
        else:
            fitting.append(item)
    return bins


def _cost(batch: list[Piece]) -> float:
    return sum(piece.cost for piece in batch)

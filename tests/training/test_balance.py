"""Dealing groups into batches, and packing them, on generated lengths."""

import random
from collections import Counter

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pj.samples import Group, Prompt, Sample
from pj.training import balance

seeded = settings(derandomize=True, database=None, deadline=None)


def group_lengths(longest):
    samples = st.lists(st.integers(1, longest), min_size=1, max_size=5)
    return st.lists(st.tuples(st.integers(1, longest), samples), min_size=1, max_size=12)


@seeded
@given(group_lengths(9000), st.integers(1, 20000), st.integers(1, 8))
def test_every_sample_is_dealt_once_and_every_batch_fits(lengths, max_tokens, world):
    passes = balance.plan(lengths, max_tokens, world)
    assert all(len(batches) == world and any(batches) for batches in passes)
    dealt = Counter((p.group, i) for batches in passes for batch in batches for p in batch for i in p.samples)
    assert dealt == {(group, i): 1 for group, (_, samples) in enumerate(lengths) for i in range(len(samples))}
    for batch in (batch for batches in passes for batch in batches):
        tokens = sum(lengths[p.group][0] + sum(lengths[p.group][1][i] for i in p.samples) for p in batch)
        assert tokens <= max_tokens or [len(piece.samples) for piece in batch] == [1]


@seeded
@given(group_lengths(9), st.integers(1, 80))
def test_each_packed_token_is_predicted_from_its_own_prompt_and_past_alone(lengths, max_tokens):
    numbers = iter(range(10**6))  # every token is different, so it shows where it came from

    def tokens(count):
        return [next(numbers) for _ in range(count)]

    groups, expected = [], {}
    for prompt_length, sample_lengths in lengths:
        prompt = Prompt(tokens(prompt_length), torch.arange(prompt_length)[None])
        samples = [Sample(tokens(n), [0.0] * n, advantage=next(numbers)) for n in sample_lengths]
        groups.append(Group(prompt, samples))
        for sample in samples:
            expected |= {t: (prompt.tokens + sample.tokens[:i], sample.advantage) for i, t in enumerate(sample.tokens)}

    for batch in balance.micro_batches(groups, max_tokens):
        segments, seen_by = batch.segments, []
        for queries, keys in zip(segments.query_lengths, segments.key_index.split(segments.key_lengths), strict=True):
            seen_by += [keys[: len(keys) - later] for later in reversed(range(queries))]
        advantages = [s.advantage for s, n in zip(batch.samples, batch.lengths, strict=True) for _ in range(n)]
        for predictor, target, advantage in zip(batch.logit_index, batch.targets, advantages, strict=True):
            seen = seen_by[predictor]
            assert (batch.tokens[seen].tolist(), advantage) == expected.pop(target.item())
            assert batch.positions[0, seen].tolist() == list(range(len(seen)))
    assert not expected


def test_a_long_group_is_shared_and_short_ones_stay_whole():
    [batches] = balance.plan([(100, [3000, 3000]), (100, [10, 10])], 16384, world=2)
    assert sorted([piece.samples for piece in batch] for batch in batches) == [[[0], [0, 1]], [[1]]]


def test_with_long_tailed_lengths_the_ranks_have_nearly_equal_work():
    rng = random.Random(0)
    lengths = [(1500, [int(rng.lognormvariate(7, 0.8)) for _ in range(5)]) for _ in range(16)]
    loads = [[sum(piece.tokens for piece in batch) for batch in batches] for batches in balance.plan(lengths, 16384, 8)]
    by_count = [sum(prompt + sum(samples) for prompt, samples in lengths[rank::8]) for rank in range(8)]
    assert sum(map(max, loads)) < 1.2 * sum(by_count) / 8 < max(by_count)

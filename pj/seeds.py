"""Every random choice is seeded by what it is for, so none depends on the rank, the batch or a resume."""

import hashlib
import random


def seed_for(*key: int | str) -> int:
    """A hash, because neighbouring seeds are not independent in every sampler."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


def permutation(length: int, *key: int | str) -> list[int]:
    return random.Random(seed_for(*key)).sample(range(length), length)

"""Caches of the vision tower's output, for when its weights stand still: in a run that freezes it, and in judging."""

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from pj.images import digest
from pj.models.families import concat_pixels
from pj.runtime import devices, ranks
from pj.samples import Pixels, Prompt

MAX_BYTES = 2 * 2**30  # of host memory, for each rank

Features = list[Tensor]  # of one image, each [image tokens, D]


class FeatureCache:
    """An image's features stay on the rank that encoded it, which sends them to other ranks on demand.

    A full cache never evicts: an epoch visits every image once, so evicting the oldest would never give a hit.
    """

    def __init__(self) -> None:
        self.cached: dict[str, Features] = {}  # by the digest of the image's pixels
        self.free_bytes = MAX_BYTES

    @torch.no_grad()
    def attach(self, prompts: Sequence[Prompt], encode_images: Callable[[Pixels], Features]) -> None:
        """Replace the prompts' pixels by their features. Every rank must call this."""
        keys = [list(map(digest, prompt.images)) for prompt in prompts]
        pixels = dict(zip(chain(*keys), (image for prompt in prompts for image in prompt.pixels), strict=True))
        needed = ranks.all_gather([list(pixels)])  # by rank
        owners = dict(ranks.all_gather([(key, ranks.rank()) for key in chain(*needed) if key in self.cached]))
        misses: list[list[str]] = []  # what each rank must encode
        for rank, rank_keys in enumerate(needed):
            misses.append([key for key in rank_keys if key not in owners])
            owners |= dict.fromkeys(misses[rank], rank)

        fresh = {key: self._store(key, encode_images(concat_pixels([pixels[key]]))) for key in misses[ranks.rank()]}
        for _ in range(max(map(len, misses)) - len(fresh)):  # FSDP needs every rank in every pass
            encode_images({})
        outgoing = [{k: fresh.get(k) or self.cached[k] for k in ks if owners[k] == ranks.rank()} for ks in needed]
        features = {key: value for received in devices.all_to_all(outgoing) for key, value in received.items()}
        for prompt, prompt_keys in zip(prompts, keys, strict=True):
            _replace_pixels(prompt, [features[key] for key in prompt_keys])

    def _store(self, key: str, features: Features) -> Features:
        features = [level.cpu() for level in features]
        size = _size(features)
        if size <= self.free_bytes:
            self.cached[key] = features
            self.free_bytes -= size
        return features


class RecentFeatures:
    """For judging, which asks about an image a few times and then moves on. A full cache drops the least recent."""

    def __init__(self) -> None:
        self.cached: dict[str, Features] = {}  # the least recently used first
        self.free_bytes = MAX_BYTES

    @torch.no_grad()
    def attach(self, prompt: Prompt, keys: list[str], encode_images: Callable[[Pixels], Features]) -> None:
        """Replace the prompt's pixels by their features. `keys` are its images' digests."""
        if not prompt.pixels:
            return
        images = []
        for key, pixels in zip(keys, prompt.pixels, strict=True):
            if key not in self.cached:
                self.cached[key] = [level.cpu() for level in encode_images(concat_pixels([pixels]))]
                self.free_bytes -= _size(self.cached[key])
            self.cached[key] = self.cached.pop(key)  # which makes it the most recent
            images.append(self.cached[key])
            while self.free_bytes < 0:
                self.free_bytes += _size(self.cached.pop(next(iter(self.cached))))
        _replace_pixels(prompt, images)


def _replace_pixels(prompt: Prompt, images: list[Features]) -> None:
    prompt.features = [torch.cat(level) for level in zip(*images, strict=True)]
    prompt.pixels = []


def _size(features: Features) -> int:
    return sum(level.nbytes for level in features)

"""A cache of the vision tower's output, for when its weights stand still: in a run that freezes it, and in judging."""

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
        self.is_full = False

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

    @torch.no_grad()
    def attach_on_this_rank(self, prompt: Prompt, keys: list[str], encode_images: Callable[[Pixels], Features]) -> None:
        """Replace one prompt's pixels by features, without other ranks. `keys` are its images' digests."""
        images = [
            self.cached.get(key) or self._store(key, encode_images(concat_pixels([pixels])))
            for key, pixels in zip(keys, prompt.pixels, strict=True)
        ]
        _replace_pixels(prompt, images)

    def _store(self, key: str, features: Features) -> Features:
        features = [level.cpu() for level in features]
        size = sum(level.nbytes for level in features)
        if size <= self.free_bytes:
            self.cached[key] = features
            self.free_bytes -= size
        else:
            self.is_full = True
        return features


def _replace_pixels(prompt: Prompt, images: list[Features]) -> None:
    prompt.features = [torch.cat(level) for level in zip(*images, strict=True)]
    prompt.pixels = []

"""A frozen vision tower gives an image the same features all through a run, so they are computed once and kept."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pj.data.images import digest
from pj.models.families import Pixels, concat_pixels
from pj.models.prompt import Prompt
from pj.runtime import devices, ranks

MAX_BYTES = 2 * 2**30  # of host memory, for each rank

Features = list[Tensor]  # of one image, each [image tokens, D]


class FeatureCache:
    """An image is kept by the rank that encoded it, which sends it to the others when they need it.

    A full cache keeps what it has: an epoch visits every image once, so evicting the oldest would never give a hit.
    """

    def __init__(self) -> None:
        self.kept: dict[str, Features] = {}  # by the digest of the image's pixels
        self.room = MAX_BYTES

    @torch.no_grad()
    def attach(self, prompts: Sequence[Prompt], encode_images: Callable[[Pixels], Features]) -> None:
        """Replace the prompts' pixels by their features. Every rank must call this."""
        keys = [list(map(digest, prompt.images)) for prompt in prompts]
        pixels = {
            k: p for own, prompt in zip(keys, prompts, strict=True) for k, p in zip(own, prompt.pixels, strict=True)
        }
        wanted = ranks.all_gather([list(pixels)])  # by rank
        keepers = dict(ranks.all_gather([(key, ranks.rank()) for own in wanted for key in own if key in self.kept]))
        new: list[list[str]] = [[] for _ in wanted]  # what each rank is to encode
        for rank, own in enumerate(wanted):
            new[rank] = [key for key in own if key not in keepers]
            keepers |= dict.fromkeys(new[rank], rank)

        fresh = {key: self._store(key, encode_images(concat_pixels([pixels[key]]))) for key in new[ranks.rank()]}
        for _ in range(max(map(len, new)) - len(fresh)):  # other ranks still need this one's shards
            encode_images({})
        parcels = [{k: fresh.get(k) or self.kept[k] for k in own if keepers[k] == ranks.rank()} for own in wanted]
        features = {key: value for parcel in devices.all_to_all(parcels) for key, value in parcel.items()}
        for prompt, own in zip(prompts, keys, strict=True):
            prompt.features = [torch.cat(level) for level in zip(*(features[key] for key in own), strict=True)]
            prompt.pixels = []

    def _store(self, key: str, features: Features) -> Features:
        features = [level.cpu() for level in features]
        if (size := sum(level.nbytes for level in features)) <= self.room:
            self.kept[key], self.room = features, self.room - size
        return features

"""A frozen vision tower gives an image the same features all through a run, so they are computed once and kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pj import devices, ranks
from pj.families import Pixels
from pj.images import digest
from pj.model import Policy
from pj.packing import joined
from pj.prompt import Prompt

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
    def attach(self, policy: Policy, prompts: Sequence[Prompt]) -> None:
        """If the tower is frozen, replace the prompts' pixels by their features. Every rank must call this."""
        if not policy.frozen_tower:
            return
        keys = [list(map(digest, prompt.images)) for prompt in prompts]
        pixels = {
            k: p for own, prompt in zip(keys, prompts, strict=True) for k, p in zip(own, prompt.pixels, strict=True)
        }
        wanted = ranks.gather([list(pixels)])  # by rank
        keepers = dict(ranks.gather([(key, ranks.rank()) for own in wanted for key in own if key in self.kept]))
        new: list[list[str]] = [[] for _ in wanted]  # what each rank is to encode
        for rank, own in enumerate(wanted):
            new[rank] = [key for key in own if key not in keepers]
            keepers |= dict.fromkeys(new[rank], rank)

        fresh = {key: self._encode(policy, key, pixels[key]) for key in new[ranks.rank()]}
        for _ in range(max(map(len, new)) - len(fresh)):  # other ranks still need this one's shards
            policy.see({})
        parcels = [{k: fresh.get(k) or self.kept[k] for k in own if keepers[k] == ranks.rank()} for own in wanted]
        features = {key: value for parcel in devices.exchange(parcels) for key, value in parcel.items()}
        for prompt, own in zip(prompts, keys, strict=True):
            prompt.features = [torch.cat(kind) for kind in zip(*(features[key] for key in own), strict=True)]
            prompt.pixels = []

    def _encode(self, policy: Policy, key: str, pixels: Pixels) -> Features:
        features = [kind.cpu() for kind in policy.see(joined([pixels]))]
        if (size := sum(kind.nbytes for kind in features)) <= self.room:
            self.kept[key], self.room = features, self.room - size
        return features

"""Finds images again after they have been resized or compressed."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pj.images import ImageSource, load_image

SKETCH, DETAIL = 16, 96  # sides, in pixels
ALIKE = 0.98  # the correlation of two sketches, from which their details are compared
MOST_DIFFERENT = 20  # of 255, anywhere in the details. Copies reach about 13, and charts of one template 40 or more


class Fingerprint(NamedTuple):
    sketch: NDArray[np.float32]  # of length 1, so that a dot product is a correlation
    detail: Image.Image
    trusted_side: int  # a small image blurs what its larger copy shows


def fingerprint(source: ImageSource) -> Fingerprint:
    image = load_image(source)
    pixels = _pixels(image, SKETCH).ravel()
    # The last two entries tell blank images apart by their brightness. Beside any real content they are nothing.
    sketch = np.append(pixels - pixels.mean(), [pixels.mean() / 4, (255 - pixels.mean()) / 4])
    detail = image.convert("L").resize((DETAIL, DETAIL), Image.Resampling.BILINEAR)
    return Fingerprint(sketch / np.linalg.norm(sketch), detail, max(1, min(DETAIL, min(image.size) // 3)))


class Lookalikes:
    def __init__(self, fingerprints: Iterable[Fingerprint]) -> None:
        self.known = list(fingerprints)
        self.sketches = np.array([own.sketch for own in self.known], np.float32).reshape(-1, 3 * SKETCH**2 + 2)

    def __len__(self) -> int:
        return len(self.known)

    def __contains__(self, image: Fingerprint) -> bool:
        """A sketch shows only the layout, which all the charts of one template share."""
        return any(
            _has_the_details(image, self.known[i]) for i in np.flatnonzero(self.sketches @ image.sketch >= ALIKE)
        )


def _has_the_details(one: Fingerprint, other: Fingerprint) -> bool:
    side = min(one.trusted_side, other.trusted_side)
    return bool(np.abs(_pixels(one.detail, side) - _pixels(other.detail, side)).max() <= MOST_DIFFERENT)


def _pixels(image: Image.Image, side: int) -> NDArray[np.float32]:
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR), np.float32)

"""Find copies of an image, even after resizing or compression: for the split, and for --exclude."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from pj.builders.draft import Draft, kept
from pj.images import ImageSource, digest, load_image
from pj.runtime.errors import UnusableRow

SKETCH = 16  # the coarse thumbnail's side, in pixels
DETAIL = 96  # the fine one's
MIN_CORRELATION = 0.98  # of two sketches, for their details to be compared
MAX_DIFFERENCE = 20  # of 255, anywhere in the details. Copies reach about 13, and charts of one template 40 or more
MAX_HELD_OUT = 1000  # images, since every row is compared with all of them


class Fingerprint:
    def __init__(self, source: ImageSource) -> None:
        image = load_image(source)
        pixels = _pixels(image, SKETCH).ravel()
        # The last two entries tell blank images apart by their brightness. They are negligible for any other image.
        sketch = np.append(pixels - pixels.mean(), [pixels.mean() / 4, (255 - pixels.mean()) / 4])
        self.sketch = sketch / np.linalg.norm(sketch)  # so that a dot product is a correlation
        self.detail = image.convert("L").resize((DETAIL, DETAIL), Image.Resampling.BILINEAR)
        self.trusted_side = max(1, min(DETAIL, min(image.size) // 3))  # a small copy has lost detail

    def has_same_detail(self, other: "Fingerprint") -> bool:
        side = min(self.trusted_side, other.trusted_side)
        return np.abs(_pixels(self.detail, side) - _pixels(other.detail, side)).max() <= MAX_DIFFERENCE


class NearDuplicates:
    """A set of images that also contains their copies. Unreadable images are left out."""

    def __init__(self, images: Iterable[ImageSource]) -> None:
        self.known = []
        for image in images:
            with suppress(UnusableRow):
                self.known.append(Fingerprint(image))
        self.sketches = np.array([known.sketch for known in self.known], np.float32).reshape(-1, 3 * SKETCH**2 + 2)

    def __contains__(self, image: ImageSource) -> bool:
        # Sketches only select candidates: they show just the layout, which all the charts of one template share.
        fingerprint = Fingerprint(image)
        candidates = np.flatnonzero(self.sketches @ fingerprint.sketch >= MIN_CORRELATION)
        return any(fingerprint.has_same_detail(self.known[i]) for i in candidates)


def check_images(draft: Draft) -> None:
    """Require images that can be read, and set `draft.subject`."""
    try:
        for image in draft.images:
            load_image(image)
        draft.subject = digest(" ".join(map(digest, draft.images)).encode())
    except UnusableRow as error:
        raise UnusableRow("its image can't be read", error.reason) from None


def hold_out(drafts: list[Draft], chosen: list[Draft]) -> None:
    """Put the chosen drafts' images, and their copies, into validation. A draft with images in both is dropped."""
    held_out = NearDuplicates(image for draft in chosen for image in draft.images)
    for draft in kept(drafts):
        is_held_out = [image in held_out for image in draft.images]
        draft.split = "validation" if all(is_held_out) else "train"
        if any(is_held_out) and not all(is_held_out):
            draft.dropped = UnusableRow("only some of its images are held out for validation")


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in Image.registered_extensions()


def _pixels(image: Image.Image, side: int) -> np.ndarray:
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR), np.float32)

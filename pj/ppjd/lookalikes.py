"""Finds images again after they have been resized or compressed."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from pj.cases import read_cases
from pj.errors import UnusableRow, UserError
from pj.evals import judgebias, mllm_judge_data
from pj.images import ImageSource, Shelf, by_digest, load_image

SKETCH, DETAIL = 16, 96  # sides, in pixels
ALIKE = 0.98  # the correlation of two sketches, from which their details are compared
MOST_DIFFERENT = 20  # of 255, anywhere in the details. Copies reach about 13, and charts of one template 40 or more
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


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


def benchmark_images(name: str) -> Lookalikes:
    """`name` is a public benchmark, BENCH=PATH for a copy of one, a folder of images, or cases."""
    images = tqdm(_distinct(_images_of(name)), desc=f"reading {name}", unit="image", disable=None)
    if not (found := Lookalikes(_readable(images))):
        raise UserError(f"--exclude {name}: found no image that can be read")
    return found


def _distinct(images: Iterable[ImageSource]) -> list[ImageSource]:
    """Each once, though many rows may share it."""
    return list({key: image for source in images for key, image in by_digest([source]).items()}.values())


def _images_of(name: str) -> list[ImageSource]:
    bench, _, copy = name.partition("=")
    if bench == "mllm-judge" or (Path(name).is_file() and mllm_judge_data.is_at(name)):
        probes, _ = mllm_judge_data.probes((copy or None) if bench == "mllm-judge" else name, None)
    elif bench == "judgebias":
        probes, _ = judgebias.probes(copy or None, None, None)
    elif files := [path for path in sorted(Path(name).expanduser().rglob("*")) if path.suffix.lower() in SUFFIXES]:
        return [*files]
    else:
        return [image for case in read_cases(name, "validation", Shelf())[0] for image in case.images]
    return [image for probe in probes for image in probe.original.images]


def _readable(images: Iterable[ImageSource]) -> Iterator[Fingerprint]:
    for image in images:
        try:
            yield fingerprint(image)
        except UnusableRow:  # then the benchmark can't use it either
            continue

"""Find copies of an image, even after resizing or compression: for the split, and for --exclude."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from pj.builders.draft import Draft, kept
from pj.data.rows import read_cases
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named, mllm_judge
from pj.images import ImageSource, digest, load_image
from pj.runtime.errors import UnusableRow, UserError

SKETCH = 16  # the coarse thumbnail's side, in pixels
DETAIL = 96  # the fine one's
MIN_CORRELATION = 0.98  # of two sketches, for their details to be compared
MAX_DIFFERENCE = 20  # of 255, anywhere in the details. Copies reach about 13, and charts of one template 40 or more
MAX_HELD_OUT = 1000  # images, since every row is compared with all of them


class Fingerprint(NamedTuple):
    sketch: NDArray[np.float32]  # unit norm, so that a dot product is a correlation
    detail: Image.Image
    trusted_side: int  # the finest resolution to compare at: a small copy has lost detail


def fingerprint(source: ImageSource) -> Fingerprint:
    image = load_image(source)
    pixels = _pixels(image, SKETCH).ravel()
    # The last two entries tell blank images apart by their brightness. They are negligible for any other image.
    sketch = np.append(pixels - pixels.mean(), [pixels.mean() / 4, (255 - pixels.mean()) / 4])
    detail = image.convert("L").resize((DETAIL, DETAIL), Image.Resampling.BILINEAR)
    return Fingerprint(sketch / np.linalg.norm(sketch), detail, max(1, min(DETAIL, min(image.size) // 3)))


class NearDuplicates:
    def __init__(self, fingerprints: Iterable[Fingerprint]) -> None:
        self.known = list(fingerprints)
        self.sketches = np.array([known.sketch for known in self.known], np.float32).reshape(-1, 3 * SKETCH**2 + 2)

    def __contains__(self, image: Fingerprint) -> bool:
        # Sketches only select candidates: they show just the layout, which all the charts of one template share.
        candidates = np.flatnonzero(self.sketches @ image.sketch >= MIN_CORRELATION)
        return any(_details_match(image, self.known[i]) for i in candidates)


def check_images(draft: Draft, excluded: dict[str, NearDuplicates]) -> None:
    """Require images that can be read and aren't excluded, and set `draft.subject`."""
    try:
        fingerprints = [fingerprint(image) for image in draft.images]
        draft.subject = digest(" ".join(map(digest, draft.images)).encode())
    except UnusableRow as error:
        raise UnusableRow("its image can't be read", error.reason) from None
    for name, images in excluded.items():
        if any(candidate in images for candidate in fingerprints):
            raise UnusableRow(f"its image is in {name}")


def excluded_images(name: str) -> NearDuplicates:
    """Read the images of a public benchmark, of a copy of one (BENCH=PATH), of a folder, or of cases."""
    fingerprints = {}  # by digest, as many rows may share an image
    for image in tqdm(_images_of(name), desc=f"reading {name}", unit="image", disable=None):
        with suppress(UnusableRow):  # the benchmark can't use an unreadable image either
            key = digest(image)
            if key not in fingerprints:
                fingerprints[key] = fingerprint(image)
    if not fingerprints:
        raise UserError(f"--exclude {name}: found no image that can be read")
    return NearDuplicates(fingerprints.values())


def hold_out(drafts: list[Draft], chosen: list[Draft]) -> None:
    """Put the chosen drafts' images, and their copies, into validation. A draft with images in both is dropped."""
    held_out = NearDuplicates(fingerprint(image) for draft in chosen for image in draft.images)
    for draft in kept(drafts):
        is_held_out = [fingerprint(image) in held_out for image in draft.images]
        draft.split = "validation" if all(is_held_out) else "train"
        if any(is_held_out) and not all(is_held_out):
            draft.dropped = UnusableRow("only some of its images are held out for validation")


def _images_of(name: str) -> list[ImageSource]:
    bench, _, copy = name.partition("=")
    if Path(name).is_file() and mllm_judge.is_at(name):
        bench, copy = "mllm-judge", name
    if bench in ("mllm-judge", "judgebias"):
        probes, _ = benchmark_named(bench).load(Data([copy] if copy else []))
        return [image for probe in probes for image in probe.original.images]
    files = [path for path in sorted(Path(name).expanduser().rglob("*")) if is_image_file(path)]
    return [*files] or [image for case in read_cases(name, "validation")[0] for image in case.images]


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in Image.registered_extensions()


def _details_match(one: Fingerprint, other: Fingerprint) -> bool:
    side = min(one.trusted_side, other.trusted_side)
    return bool(np.abs(_pixels(one.detail, side) - _pixels(other.detail, side)).max() <= MAX_DIFFERENCE)


def _pixels(image: Image.Image, side: int) -> NDArray[np.float32]:
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR), np.float32)

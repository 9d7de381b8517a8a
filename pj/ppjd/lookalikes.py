"""Finds images again after they have been resized or compressed, by how well their thumbnails correlate."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from pj.cases import read_cases
from pj.errors import UnusableRow, UserError
from pj.evals import judgebias, mllm_judge_data
from pj.images import ImageSource, Shelf, by_digest, load_image

SIDE, ALIKE = 24, 0.99
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")

Fingerprint = NDArray[np.float32]  # of length 1, so that a dot product is a correlation


def fingerprint(source: ImageSource) -> Fingerprint:
    pixels = np.asarray(load_image(source).resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32).ravel()
    # The last two entries tell blank images apart by their brightness. Beside any real content they are nothing.
    vector = np.append(pixels - pixels.mean(), [pixels.mean() / 4, (255 - pixels.mean()) / 4])
    return vector / np.linalg.norm(vector)


class Lookalikes:
    def __init__(self, fingerprints: Iterable[Fingerprint]) -> None:
        self.known = np.array(list(fingerprints), np.float32).reshape(-1, 3 * SIDE**2 + 2)

    def __len__(self) -> int:
        return len(self.known)

    def __contains__(self, image: Fingerprint) -> bool:
        return bool((self.known @ image >= ALIKE).any())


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

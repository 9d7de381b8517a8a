"""The images that --exclude names, which no triplet may show."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from pj.cases import read_cases
from pj.errors import UnusableRow, UserError
from pj.evals import judgebias, mllm_judge_data
from pj.images import ImageSource, Shelf, digest
from pj.ppjd.lookalikes import Fingerprint, Lookalikes, fingerprint

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def excluded_images(name: str) -> Lookalikes:
    """`name` is a public benchmark, BENCH=PATH for a copy of one, a folder of images, or cases."""
    images = tqdm(_images_of(name), desc=f"reading {name}", unit="image", disable=None)
    if not (found := Lookalikes(_fingerprints(images))):
        raise UserError(f"--exclude {name}: found no image that can be read")
    return found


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


def _fingerprints(images: Iterable[ImageSource]) -> Iterator[Fingerprint]:
    """Of each image once, though many rows may share it."""
    seen = set()
    for image in images:
        with suppress(UnusableRow):  # then the benchmark can't use it either
            if (key := digest(image)) not in seen:
                seen.add(key)
                yield fingerprint(image)

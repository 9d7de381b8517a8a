"""A source's name -> the files of one of its splits: in a folder, in one that `datasets` saved, or on the hub.

`datasets` is imported where it is used, since it takes seconds, and plain files don't need it.
"""

import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pj.data.cells import leaves
from pj.data.files import BINARY_SUFFIXES, SUFFIXES, TABLE_SUFFIXES, leaves_download, local_or_hub, read_rows
from pj.runtime.errors import UserError, first_line

HELD_OUT = ["validation", "valid", "val", "dev", "test"]
SPLIT_NAMES = {  # by purpose, the splits to look for. A run never validates on its training split
    "train": ["train"],
    "validation": HELD_OUT,
    "judging": [*HELD_OUT, "train"],
    "test": ["test", "train"],
}
SAVED_TO_DISK = ("dataset_dict.json", "state.json")


class Split(NamedTuple):
    name: str | None  # None for a single file
    files: list[Path]


def data_files(source: str, purpose: str) -> list[Path]:
    return find_split(source, purpose).files


def find_split(source: str, purpose: str) -> Split:
    """Find the split for this purpose. `source` may end in :CONFIG, :SPLIT or both."""
    name, *choices = [source] if "://" in source or Path(source).expanduser().exists() else source.split(":")
    root = local_or_hub(name, "dataset", ["README.md", *SAVED_TO_DISK])
    if root.exists() and not root.is_dir():
        return Split(None, [root])
    try:
        if any((root / file).exists() for file in SAVED_TO_DISK):
            return _saved_to_disk(source, local_or_hub(name, "dataset"), choices, purpose)
        split = _listed_in_card(name, root / "README.md", choices, purpose)
    except UserError:
        raise
    except Exception as error:  # each format fails in its own way
        raise UserError(f"{source} can't be read by `datasets`: {first_line(error)}") from None
    split = split or _named_after_split(source, local_or_hub(name, "dataset"), choices, purpose)
    files = split.files
    if outside := [file for file in files if leaves_download(file, root)]:
        raise UserError(f"{source}: its card lists {outside[0]}, which is outside the data set")
    totals = {int(match[1]) for file in files if (match := re.search(r"\d-of-(\d+)", file.stem))}
    if totals and len({file.parent for file in files}) == 1 and totals != {len(files)}:
        raise UserError(f"{source}: it has {len(files)} shards, whose names say {sorted(totals)}. Fetch one whole set")
    return split


def _saved_to_disk(source: str, root: Path, choices: list[str], purpose: str) -> Split:
    import datasets

    saved = datasets.load_from_disk(str(root))
    name = _choose_split(source, list(saved), choices, purpose) if isinstance(saved, datasets.DatasetDict) else None
    return Split(name, [Path(file["filename"]) for file in (saved[name] if name else saved).cache_files])


def _listed_in_card(name: str, card: Path, choices: list[str], purpose: str) -> Split | None:
    """Follow the `configs` in a data set's card, if it has any, and fetch only what the split needs."""
    if not card.is_file() or b"configs:" not in card.read_bytes():
        return None
    from datasets.data_files import DataFilesList, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    configs = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data)
    if not configs:
        return None
    config = choices[0] if choices and choices[0] in configs else configs.get_default_config_name()
    if config is None:
        raise UserError(f"{name} has the configs {', '.join(configs):.500}. Name one, as in {name}:{min(configs)}")
    choices = [choice for choice in choices if choice != config]
    folder = configs[config].get("data_dir", "")
    if not configs[config].get("data_files"):
        return _named_after_split(name, local_or_hub(name, "dataset") / folder, choices, purpose)
    by_split = sanitize_patterns(configs[config]["data_files"])
    split = _choose_split(name, by_split, choices, purpose)
    patterns = [str(Path(folder, pattern)) for pattern in by_split[split]]
    root = local_or_hub(name, "dataset", [pattern.replace("**/", "*") for pattern in patterns])
    listed = map(Path, DataFilesList.from_patterns(patterns, str(root)))
    files = [file for file in listed if file.suffix.lower() in SUFFIXES]
    if files and (files[0].suffix not in BINARY_SUFFIXES or _names_image_files(files[0])):
        local_or_hub(name, "dataset")  # the pictures may lie anywhere in the set
    return Split(split, files) if files else None


def _names_image_files(file: Path) -> bool:
    values = list(leaves([row for _, row in islice(read_rows(file), 16)]))
    has_names = any(re.search(r"(?i)\.(jpe?g|png|gif|webp|bmp|tiff?)$", str(value)) for value in values)
    return has_names and not any(isinstance(value, bytes) for value in values)


def _named_after_split(source: str, root: Path, choices: list[str], purpose: str) -> Split:
    """Find train.jsonl, data/train-00000.parquet or train/0.parquet. A subfolder serves as a config."""
    if len(choices) > 1 or (choices and (root / choices[0]).is_dir() and choices[0] not in SPLIT_NAMES["judging"]):
        root /= choices[0]
        choices = choices[1:]
    files = [path for path in sorted([*root.glob("*"), *root.glob("*/*")]) if path.suffix.lower() in SUFFIXES]

    def named(split: str) -> list[Path]:
        pattern = re.compile(rf"(?i)(?!train.*(val|dev|test))(.*[-_.])?{re.escape(split)}([-_]\d.*)?")
        return [path for path in files if any(map(pattern.fullmatch, path.relative_to(root).with_suffix("").parts))]

    by_split = {split: found for split in [*choices, *SPLIT_NAMES["judging"]] if (found := named(split))}
    by_split = by_split or {"train": [path for path in files if path.suffix != ".json"] or files}
    name = _choose_split(source, by_split, choices, purpose)
    found = by_split[name]
    found = [path for path in found if path.suffix.lower() not in TABLE_SUFFIXES] or found  # a table is an export
    sets = {(path.parent, path.suffix, re.sub(r"\d+(-of-.*)?", "", path.stem)) for path in found}
    if len(sets) != 1:
        listed = ", ".join(str(path.relative_to(root)) for path in found) or f"no {', '.join(SUFFIXES)}"
        raise UserError(f"{source}: expected one file or one set of shards, and found {listed:.500}. Name the file")
    return Split(name, found)


def _choose_split(source: str, splits: Collection[str], choices: list[str], purpose: str) -> str:
    only = list(splits) if len(splits) == 1 and purpose in ("judging", "test") else []
    wanted = choices[:1] or SPLIT_NAMES[purpose] + only
    for name in wanted:
        if name in splits:
            return name
    raise UserError(f"{source} has no split {wanted[0]!r}. Its splits are {', '.join(splits)}: name one after a colon")

"""A data set's name -> the files of one of its splits: in a folder, in one that `datasets` saved, or on the hub.

`datasets` and the hub client are imported where they are used, so that plain files need neither.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path

from pj.data.files import BINARY_SUFFIXES, DATA_SUFFIXES, SUFFIXES, TABLE_SUFFIXES, local_or_hub, read_rows
from pj.data.images import leaves, looks_like_image
from pj.data.layouts import SYNONYMS, first
from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line, warn

HELD_OUT = ["validation", "valid", "val", "dev", "test"]
SPLIT_NAMES = {  # by purpose, the splits to look for. A run never validates on its training split
    "train": ["train"],
    "validation": HELD_OUT,
    "judging": [*HELD_OUT, "train"],
    "test": ["test", "train"],
}
SHARD = re.compile(r"(.*)[-_](\d+)-of-(\d+)(-\w+)?")
SAVED_TO_DISK = ("dataset_dict.json", "state.json")


def data_files(source: str, purpose: str) -> list[Path]:
    """Find the files of the split for this purpose. `source` may end in :CONFIG, :SPLIT or both."""
    name, *choices = [source] if "://" in source or Path(source).expanduser().exists() else source.split(":")
    root = local_or_hub(name, "dataset", ["README.md", *SAVED_TO_DISK])
    if root.exists() and not root.is_dir() and not choices:  # a fetch that matched no file makes no folder
        return [root]
    if any((root / file).exists() for file in SAVED_TO_DISK):
        return _saved_to_disk(source, local_or_hub(name, "dataset"), choices, purpose)
    files = _declared_in_card(source, name, root / "README.md", choices, purpose)
    files = files or _named_after_split(source, local_or_hub(name, "dataset"), choices, purpose)
    _require_whole(source, files)
    return files


def _require_whole(source: str, files: list[Path]) -> None:
    """Files such as train-00001-of-00003 say how many there should be."""
    sets: dict[Path, list[tuple[int, int]]] = {}
    for file in files:
        if match := SHARD.fullmatch(file.stem):
            sets.setdefault(file.parent / match[1], []).append((int(match[2]), int(match[3])))
    for start, shards in sets.items():
        totals = sorted({total for _, total in shards})
        if len(totals) > 1 or len(shards) > len(set(shards)):
            raise UserError(f"{source}: its {start.name} files are of several sets ({totals} shards). Remove the older")
        if len(shards) < totals[0]:
            numbers = ", ".join(str(number) for number, _ in shards)
            raise UserError(
                f"{source}: of the {totals[0]} shards of {start.name}, it has only the numbers {numbers:.200}. "
                "Fetch the rest, or name the files to use"
            )


def _saved_to_disk(source: str, root: Path, choices: list[str], purpose: str) -> list[Path]:
    import datasets

    with _reading(source):
        saved = datasets.load_from_disk(str(root))
    if isinstance(saved, datasets.DatasetDict):
        saved = saved[_split(source, list(saved), choices, purpose)]
    return [Path(file["filename"]) for file in saved.cache_files]


def _declared_in_card(source: str, name: str, card: Path, choices: list[str], purpose: str) -> list[Path]:
    """Fetch only the split's files, if the set's card lists its configs."""
    if not card.is_file() or b"configs:" not in card.read_bytes():
        return []
    from datasets.data_files import DataFilesList, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    with _reading(source):
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data)
        config = choices[0] if choices and choices[0] in configs else configs.get_default_config_name()
    if not configs:
        return []
    if config is None:
        raise _choose_a_config(source, name, configs)
    if choices[:1] == [config]:
        choices = choices[1:]
    settings = configs[config]
    folder = settings.get("data_dir", "")
    if not settings.get("data_files"):
        return _named_after_split(source, local_or_hub(name, "dataset") / folder, choices, purpose)
    by_split = sanitize_patterns(settings["data_files"])
    patterns = [str(Path(folder, pattern)) for pattern in by_split[_split(source, by_split, choices, purpose, configs)]]

    def fetched(wanted: list[str] | None) -> list[Path]:
        with _reading(source):
            return [*map(Path, DataFilesList.from_patterns(patterns, str(local_or_hub(name, "dataset", wanted))))]

    files = fetched([pattern.replace("**/", "*") for pattern in patterns])
    if all(file.suffix in BINARY_SUFFIXES for file in files) and not _names_image_files(files[0]):
        return files
    files = fetched(None)  # the whole set, since the rows may name pictures beside it
    if all(file.suffix.lower() in SUFFIXES for file in files):
        return files
    return ranks.once_per_node(lambda: _converted(source, files))


def _names_image_files(file: Path) -> bool:
    cells = [first(row, SYNONYMS["images"]) for _, row in islice(read_rows(file), 16) if isinstance(row, dict)]
    return looks_like_image(cells) and not any(isinstance(value, bytes) for value in leaves(cells))


def _converted(source: str, files: list[Path]) -> list[Path]:
    """Have `datasets` convert folders of images, archives and the like to Arrow files in its cache."""
    import datasets
    from datasets.load import infer_module_for_data_files

    with _reading(source):
        listed = datasets.data_files.DataFilesDict.from_patterns({"train": [*map(str, files)]})
        kind, options = infer_module_for_data_files(listed)
        converted = datasets.load_dataset(kind, data_files=listed, split="train", **options)
    return [Path(file["filename"]) for file in converted.cache_files]


def _named_after_split(source: str, root: Path, choices: list[str], purpose: str) -> list[Path]:
    """Find train.jsonl, data/train-00000.parquet or train/0.parquet. Several subfolders with the split are configs."""
    if len(choices) > 1 or (choices and (root / choices[0]).is_dir() and choices[0] not in SPLIT_NAMES["judging"]):
        root /= choices[0]
        choices = choices[1:]
    everything = sorted([*root.glob("*"), *root.glob("*/*")])
    names = choices or SPLIT_NAMES[purpose]
    # Tables come after other formats, of which they are usually an export, and train after every other split.
    for suffixes, name in sorted(product([DATA_SUFFIXES, TABLE_SUFFIXES], names), key=lambda pair: pair[1] == "train"):
        files = [path for path in everything if path.suffix.lower() in suffixes]
        shard = re.compile(rf"{re.escape(name)}([-_]\d.*)?", re.IGNORECASE)
        named = [path for path in files if any(map(shard.fullmatch, path.relative_to(root).with_suffix("").parts))]
        configs = {path.parent.name for path in named if path.parent != root and not shard.fullmatch(path.parent.name)}
        if len(configs) > 1:
            raise _choose_a_config(source, source, sorted(configs))
        if len({path.suffix for path in named}) > 1:
            raise UserError(f"{source}: its {name} split is there in several formats. Name the one file to use")
        if len(named) > 1 and not _are_shards(named):
            listed = ", ".join(str(path.relative_to(root)) for path in named)
            warn(f"{source}: {listed:.500} are read as one split. If that is wrong, name one file")
        if named:
            return named
    found = (
        _found_by_datasets(source, root, names) if any(path.suffix.lower() in SUFFIXES for path in everything) else []
    )
    if not found:
        raise UserError(f"{source}: found no {names[0]}{', '.join(SUFFIXES)}. Name the file to use")
    return found


def _found_by_datasets(source: str, root: Path, names: list[str]) -> list[Path]:
    """It knows more names for the splits, and takes files that are named after none for `train`."""
    from datasets.data_files import DataFilesList, get_data_patterns

    with _reading(source):
        by_split = get_data_patterns(str(root.absolute()))
        patterns: list[str] = next((by_split[name] for name in names if name in by_split), [])
        listed = DataFilesList.from_patterns(patterns, str(root.absolute())) if patterns else []
    files = [Path(file) for file in listed if Path(file).suffix.lower() in SUFFIXES]
    suffixes = Counter(file.suffix for file in files)  # as in `datasets`, the commonest kind is the data
    if not files:
        return []
    kind = max(suffixes, key=lambda own: (suffixes[own], own == ".parquet"))
    chosen = [file for file in files if file.suffix == kind]
    found = ", ".join(os.path.relpath(file, root) for file in files)
    if not _are_shards(chosen) and len(files) > 1:
        raise UserError(f"{source}: no file is named {names[0]}, and it has {found:.500}. Name the files to use")
    if not _are_shards(chosen):
        warn(f"{source}: no file is named {names[0]}, so {found} is read")
    return chosen


def _are_shards(paths: list[Path]) -> bool:
    """Whether the files are numbered (test_10k is not), or fill a folder named after a split."""
    is_numbered = all(re.search(r"(?i)([-_]\d+|-of-\d+-\w+)$", path.stem) for path in paths)
    return len({path.parent for path in paths}) == 1 and (is_numbered or paths[0].parent.name in SPLIT_NAMES["judging"])


def _split(
    source: str, splits: Collection[str], choices: list[str], purpose: str, configs: Collection[str] = ()
) -> str:
    only = list(splits) if len(splits) == 1 and purpose in ("judging", "test") else []
    wanted = choices[:1] or SPLIT_NAMES[purpose] + only
    for name in wanted:
        if name in splits:
            return name
    others = f", and its configs {', '.join(configs)}" if len(configs) > 1 else ""
    raise UserError(
        f"{source} has no split {wanted[0]!r}. Its splits are {', '.join(splits)}{others}: "
        f"name one after a colon, as in {source.partition(':')[0]}:{next(iter(splits))}"
    )


def _choose_a_config(source: str, name: str, configs: Collection[str]) -> UserError:
    listed = ", ".join(configs)
    return UserError(f"{source} has the configs {listed:.500}. Name one, as in {name}:{next(iter(configs))}")


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each format fails in its own way
        raise UserError(f"{source} can't be read by `datasets`: {first_line(error)}") from None

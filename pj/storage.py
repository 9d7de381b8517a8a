"""What we store is written whole or not at all, and carries a format number."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from safetensors import SafetensorError

from pj import ranks
from pj.errors import UserError, first_line

DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def free_bytes(folder: Path) -> int:
    """On the disk that holds this folder, or would."""
    return shutil.disk_usage(_nearest_existing(folder)).free


def not_written(target: Path, error: BaseException) -> UserError:
    free = free_bytes(target.parent)
    return UserError(
        f"{target} can't be written ({first_line(error)}), with {free / 2**30:.1f} GiB free. If the disk or your quota "
        "is full, make room and run the same command again: what was saved before is intact"
    )


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in DISK_FAULTS:
            raise
        raise not_written(target, error) from None


@contextmanager
def whole_file(target: Path) -> Iterator[TextIO]:
    """A scratch file that replaces `target` only if the block succeeds."""
    if target.exists() and not target.is_file():
        raise UserError(f"{target} is not an ordinary file, so it won't be replaced. Choose another name")
    target = target.resolve()  # write through a link
    partial = target.with_name(f"{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("w", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{target} can't be written: {first_line(error)}. Choose another place") from None
    try:
        with writing(target), file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        if partial.exists() and not partial.stat().st_size:  # what was written before an error is left to the user
            partial.unlink()


def require_writable(folder: Path) -> None:
    """Before hours of work that would have nowhere to go."""
    nearest = _nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(
            f"{folder} can't be written, as {nearest} is not a folder that you may write in. Choose another"
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    with whole_file(path) as file:
        file.write(json.dumps(content, indent=2) + "\n")


def read_stored(path: Path, newest_format: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        require_known_format(path, content["format"], newest_format)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by Perception-Judge: {first_line(error)}") from None
    return content


def require_known_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{path} has format {found}, newer than this version reads: upgrade it")


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """A scratch folder for the ranks to fill. It becomes `target` only once all have finished."""
    partial, replaced = (target.with_name(f".{target.name}.{state}") for state in ("partial", "replaced"))
    with writing(target):
        if ranks.is_main():
            for leftover in (partial, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir(parents=True)
        ranks.barrier()
        try:
            yield partial
        except Exception:
            shutil.rmtree(partial, ignore_errors=True)  # it may be what has filled the disk
            raise
        ranks.barrier()
        if ranks.is_main():
            for path in [*partial.rglob("*"), partial]:
                _flush(path)
            if target.exists():
                target.rename(replaced)
            partial.rename(target)
            _flush(target.parent)
            shutil.rmtree(replaced, ignore_errors=True)
        ranks.barrier()


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def _flush(path: Path) -> None:
    """To the disk itself, so that a power cut can't take the new folder after the old one is deleted."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in DISK_FAULTS:  # some network file systems merely can't flush a folder
            raise
    finally:
        os.close(descriptor)

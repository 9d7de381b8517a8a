"""Files on disk: atomic writes, format numbers, and the lock on an output folder."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError

from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line, warn


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Report a full disk, or a place that can't be written, as the user's error."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise write_error(target, error) from None


def write_error(target: Path, error: BaseException) -> UserError:
    return UserError(
        f"{target} can't be written ({first_line(error)}). Choose another place, or if the disk or your quota is full, "
        "make room and run the same command again: what was saved before is intact"
    )


@contextmanager
def atomic_write(target: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Yield a temporary file that replaces `target` only if the block succeeds."""
    if target.exists() and not target.is_file():
        raise UserError(f"{target} is not an ordinary file, so it won't be replaced. Choose another name")
    target = target.resolve()  # write through a link
    partial = target.with_name(f"{target.name}.partial")
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open(mode, encoding=None if "b" in mode else "utf-8") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    finally:
        if partial.exists() and not partial.stat().st_size:  # what was written before an error is left to the user
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        print(json.dumps(content, indent=2), file=file)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary folder for the ranks to fill. It becomes `target` only once all have finished."""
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
                _fsync(path)
            if target.exists():
                target.rename(replaced)
            partial.rename(target)
            _fsync(target.parent)
            shutil.rmtree(replaced, ignore_errors=True)
        ranks.barrier()


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create a folder, and have rank 0 lock it against other commands."""
    with ExitStack() as stack:
        if ranks.is_main():
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / ".lock").open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"{folder} is in use by another run: stop it, or write elsewhere") from None
            except OSError:
                warn(f"the file system of {folder} has no locks, so a second run in it would go unnoticed")
        ranks.barrier()
        yield


def file_digests(files: Sequence[Path]) -> list[str]:
    """Hash every byte of each file. The ranks share the work, so all must call this."""

    def numbered_digest(index: int) -> tuple[int, str]:
        with files[index].open("rb") as file:
            return index, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(numbered_digest, ranks.shard(range(len(files)))))
    return [digest for _, digest in sorted(ranks.all_gather(digests))]


def read_stored(path: Path, newest_format: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        require_known_format(path, content["format"], newest_format)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by Perception-Judge: {first_line(error)}") from None
    return content


def require_known_format(path: Path | str, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{path} has format {found}, newer than this version reads: upgrade it")


def _fsync(path: Path) -> None:
    """Flush to the disk. Otherwise a power cut could lose the new folder after the old one is deleted."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network disks can't sync a folder
            raise
    finally:
        os.close(descriptor)

"""Files on disk: atomic writes, format versions, the lock on out_dir, and reading a run folder."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from safetensors import SafetensorError

from pj import migrate
from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line, warn

DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
RUN_FORMAT = 1
CHECKPOINT_FORMAT = 5


@contextmanager
def atomic_write(target: Path) -> Iterator[TextIO]:
    """A temporary file that replaces `target` only if the block succeeds."""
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
        with catch_disk_errors(target), file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        if partial.exists() and not partial.stat().st_size:  # what was written before an error is left to the user
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2) + "\n")


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """A temporary folder for the ranks to fill. It becomes `target` only once all have finished."""
    partial, replaced = (target.with_name(f".{target.name}.{state}") for state in ("partial", "replaced"))
    with catch_disk_errors(target):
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
def lock_folder(out_dir: str) -> Iterator[None]:
    """Lock out_dir against other runs, and check that all ranks see the same folder."""
    folder = Path(out_dir).expanduser()
    lock_file = folder / ".lock"
    token = ranks.all_gather([uuid.uuid4().hex.encode()])[0]
    with ExitStack() as stack:
        if ranks.is_main():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(lock_file.open("ab", buffering=0))
            except OSError as error:
                raise UserError(f"out_dir {folder} can't be written: {first_line(error)}. Choose another") from None
            with catch_disk_errors(lock_file):
                _lock(file, token)
        ranks.barrier()
        if not ranks.is_main() and not (lock_file.exists() and lock_file.read_bytes() == token):
            raise UserError(f"rank {ranks.rank()} doesn't see rank 0's {folder}: put out_dir on a shared disk")
        yield


@contextmanager
def catch_disk_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in DISK_ERRNOS:
            raise
        raise disk_error(target, error) from None


def disk_error(target: Path, error: BaseException) -> UserError:
    free = free_bytes(target.parent)
    return UserError(
        f"{target} can't be written ({first_line(error)}), with {free / 2**30:.1f} GiB free. If the disk or your quota "
        "is full, make room and run the same command again: what was saved before is intact"
    )


def free_bytes(folder: Path) -> int:
    """The free space on the disk of a folder, which need not exist yet."""
    return shutil.disk_usage(_nearest_existing(folder)).free


def require_writable(folder: Path) -> None:
    """Refuse a folder that can't be written now, and not after hours of work."""
    nearest = _nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{folder} can't be written, as {nearest} is not a writable folder. Choose another")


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


def require_known_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{path} has format {found}, newer than this version reads: upgrade it")


def is_run_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "metrics.jsonl").exists()


def read_run_config(folder: Path) -> dict[str, Any]:
    return migrate.run_config(read_stored(folder / "config.json", RUN_FORMAT))


def checkpoints_in(folder: Path) -> list[Path]:
    """List a folder's checkpoints, oldest first."""
    return sorted(folder.glob("step-" + "[0-9]" * 8))


def read_progress(checkpoint: Path) -> dict[str, Any]:
    return migrate.progress(read_stored(checkpoint / "progress.json", CHECKPOINT_FORMAT))


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def _fsync(path: Path) -> None:
    """Flush to the disk. Otherwise a power cut could lose the new folder after the old one is deleted."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in DISK_ERRNOS:  # some network file systems just can't fsync a folder
            raise
    finally:
        os.close(descriptor)


def _lock(file: BinaryIO, token: bytes) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        folder = Path(file.name).parent
        raise UserError(f"{folder} is in use by another run: stop it, or choose another out_dir") from None
    except OSError:
        warn("out_dir's file system has no locks, so a second run in it would go unnoticed")
    file.truncate(0)
    file.write(token)
    os.fsync(file.fileno())

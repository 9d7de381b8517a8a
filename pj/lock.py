"""One run at a time in an out_dir, and the same out_dir for all of its ranks."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from pj import ranks
from pj.errors import UserError, first_line
from pj.storage import writing


@contextmanager
def claim(out_dir: str) -> Iterator[None]:
    folder = Path(out_dir).expanduser()
    lock_file, token = folder / ".lock", ranks.gather([uuid.uuid4().hex.encode()])[0]
    with ExitStack() as held:
        if ranks.is_main():
            with writing(lock_file):
                _lock(held.enter_context(_open_for_run(lock_file)), token)
        ranks.barrier()
        if not ranks.is_main() and not (lock_file.exists() and lock_file.read_bytes() == token):
            raise UserError(f"rank {ranks.rank()} doesn't see rank 0's {folder}: put out_dir on a shared disk")
        yield


def _open_for_run(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)
    except OSError as error:
        raise UserError(f"out_dir {path.parent} can't be written: {first_line(error)}. Choose another") from None


def _lock(file: BinaryIO, token: bytes) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        folder = Path(file.name).parent
        raise UserError(f"{folder} is in use by another run: stop it, or choose another out_dir") from None
    except OSError:
        print("warning: out_dir's file system has no locks, so a second run in it would go unnoticed")
    file.truncate(0)
    file.write(token)
    os.fsync(file.fileno())

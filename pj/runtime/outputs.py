"""A command replaces only files that it wrote itself and that nobody has changed since.

Beside each output, a hidden record lists the SHA-256 of each version that was written, with the command's name.
"""

import filecmp
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pj.runtime.errors import UserError, warn
from pj.runtime.storage import atomic_write


@contextmanager
def output_file(path: Path, command: str, mode: str = "w") -> Iterator[IO[Any]]:
    """Write a file that users may edit. An earlier one with no record is kept as NAME.HASH.old."""
    with atomic_write(path, mode) as file:
        yield file
        file.flush()
        require_replaceable(path, command, looks_like_output=True)  # it may have been edited in the meantime
        if _has_content(path) and not _record_of(path).exists() and not filecmp.cmp(path, file.name, shallow=False):
            kept = path.resolve().rename(f"{path.resolve()}.{_signature(path, command)[:8]}.old")
            warn(f"{path} may have been edited, so its earlier content is kept as {kept}")
        with _record_of(path).open("a") as record:
            print(_signature(Path(file.name), command), file=record)


def require_replaceable(path: Path, command: str, looks_like_output: bool) -> None:
    """Refuse to overwrite a user's work. `looks_like_output` decides for a file that has no record."""
    if not _has_content(path):
        return
    record = _record_of(path)
    if not (_signature(path, command) in record.read_text(errors="replace") if record.exists() else looks_like_output):
        raise UserError(
            f"{path} would be overwritten, and it has been edited or was not written by {command}. "
            "Move or delete it and run the same command, which reuses any saved replies. Or choose another --out"
        )


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _record_of(path: Path) -> Path:
    target = path.resolve()  # the record stays with the file that a link points to
    return target.with_name(f".{target.name}.sha256")


def _signature(path: Path, command: str) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {command}"

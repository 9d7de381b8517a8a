"""A command replaces only files that it wrote itself and that nobody has changed since.

Beside each output, a hidden record lists the SHA-256 of each version that was written, with the command's name.
"""

import filecmp
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from pj.runtime.errors import UserError, warn
from pj.runtime.storage import atomic_write, catch_disk_errors


@contextmanager
def output_file(path: Path, command: str) -> Iterator[TextIO]:
    """Write a file that users may edit. An older one with no record may hold edits, so it is kept as NAME.HASH.old."""
    with atomic_write(path) as file:
        yield file
        file.flush()
        require_replaceable(path, command, is_ours=lambda old: True)  # it may have been edited in the meantime
        if _has_content(path) and not _signatures(path) and not filecmp.cmp(path, file.name, shallow=False):
            kept = path.resolve().rename(f"{path.resolve()}.{_signature(path, command)[:8]}.old")
            warn(f"{path} may have been edited, so its earlier content is kept as {kept}")
        record_output(path, command, content=Path(file.name))


def record_output(path: Path, command: str, content: Path | None = None) -> None:
    """Note what `path` holds, or the `content` that is about to replace it."""
    signature = _signature(content or path, command)
    if signature not in _signatures(path):
        with catch_disk_errors(path), _record_of(path).open("a") as record:
            print(signature, file=record)


def require_replaceable(path: Path, command: str, is_ours: Callable[[Path], bool] = lambda path: False) -> None:
    """Refuse to overwrite a user's work. For a file that has no record, `is_ours` decides."""
    if not _has_content(path):
        return
    recorded = _signatures(path)
    if not (_signature(path, command) in recorded if recorded else is_ours(path)):
        raise UserError(
            f"{path} would be overwritten, and it has been edited or was not written by {command}. "
            "Move or delete it and run the same command, which reuses any saved replies. Or choose another --out"
        )


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _record_of(path: Path) -> Path:
    target = path.resolve()  # the record stays with the file that a link points to
    return target.with_name(f".{target.name}.sha256")


def _signatures(path: Path) -> list[str]:
    record = _record_of(path)
    return record.read_text(errors="replace").splitlines() if record.exists() else []


def _signature(path: Path, command: str) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {command}"

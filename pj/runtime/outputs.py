"""A command replaces only files that it wrote itself and that nobody has changed since.

Beside each output, a hidden file records the command's name and the output's SHA-256.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

from pj.runtime.errors import UserError
from pj.runtime.storage import atomic_write


def record_output(path: Path, command: str) -> None:
    with atomic_write(_record_of(path)) as file:
        file.write(_signature(path, command))


def require_replaceable(path: Path, command: str, is_ours: Callable[[Path], bool] = lambda path: False) -> None:
    """Refuse to overwrite a user's work. For a file that has no record, `is_ours` decides."""
    if not path.is_file() or not path.stat().st_size:
        return
    record = _record_of(path)
    if record.exists():
        is_replaceable = record.read_text(errors="replace") == _signature(path, command)
    else:
        is_replaceable = is_ours(path)
    if not is_replaceable:
        raise UserError(
            f"{path} would be overwritten, and it has been edited or was not written by {command}. "
            "Move or delete it, or choose another --out"
        )


def _record_of(path: Path) -> Path:
    target = path.resolve()  # the record stays with the file that a link points to
    return target.with_name(f".{target.name}.sha256")


def _signature(path: Path, command: str) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {command}\n"

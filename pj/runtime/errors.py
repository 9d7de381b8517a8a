"""User errors and warnings, and how a command reports them."""

import io
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field


class UserError(Exception):
    """Ends the command. The message names the file, row or key, the cause and the remedy."""


class HubUnreachable(UserError):
    """The hub gave no answer about a name, so the name may be right."""


class StopAndSave(UserError):
    """Ends a run while its weights are those of a whole step, so that it can be saved first."""


class UnusableRow(Exception):
    """Skips one row of data. The builders count rows by `reason`, so they put a row's particulars in `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = detail


class LeftOut(UnusableRow):
    """Skips a row that has nothing wrong with it, such as a tie where ties aren't used. max_skipped ignores these."""


@dataclass(frozen=True)
class Skipped:
    where: str
    reason: str
    is_fault: bool = field(default=True, compare=False)

    @classmethod
    def of(cls, where: str, error: UnusableRow) -> "Skipped":
        return cls(where, str(error), is_fault=not isinstance(error, LeftOut))

    def to_json(self) -> dict[str, str]:
        return {"where": self.where, "reason": self.reason}

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


def require_usable(source: str, usable: int, skipped: Sequence[Skipped], hint: str = "") -> None:
    if not usable:
        reasons = "".join(f"\n  {row}" for row in skipped[:5])
        raise UserError(f"{source}: none of its {len(skipped)} rows is usable{reasons}\n{hint}".rstrip())


def require_few_skipped(source: str, usable: int, skipped: Sequence[Skipped], max_skipped: float) -> None:
    """Stop if so many rows are faulty that the rest may not stand for the data."""
    require_usable(source, usable, skipped)
    faulty = [row for row in skipped if row.is_fault]
    if len(faulty) / (usable + len(faulty)) > max_skipped:
        reasons = "".join(f"\n  {row}" for row in faulty[:5])
        raise UserError(
            f"{source}: {len(faulty)} of its {usable + len(faulty)} rows are unusable, which is more than "
            f"max_skipped = {max_skipped:g}. Mend them, or raise --max_skipped to go on without them{reasons}"
        )


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a UserError into one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that can't show a character mustn't end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except UserError as error:
        if int(os.environ.get("RANK", 0)) != 0:
            time.sleep(10)  # torchrun stops every rank when one exits: let only rank 0 print
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("stopped by Ctrl-C", file=sys.stderr)
        sys.exit(130)


def warn(message: str) -> None:
    """Print a warning on stderr. Of several ranks, only the first prints."""
    if int(os.environ.get("RANK", 0)) == 0:
        with suppress(OSError):  # Ctrl-C ends a `| tee` first, and the run still has to save
            print(f"warning: {message}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def excerpt(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"

"""User errors and warnings, and how a command reports them."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class UserError(Exception):
    """Ends the command. The message names the file, row or key, the cause and the remedy."""


class HubUnreachable(UserError):
    """The hub gave no answer about a name, so the name may be right."""


class BrokenSync(UserError):
    """The engine is not sampling from the policy. Every rank raises this at the same point."""


class FunctionError(UserError):
    """The config's function of that `key` has raised, or has returned something unusable."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class NoMixedGroups(UserError):
    """With skip_equal_groups, the data can't fill a step."""

    def __init__(self, step: int, mixed: int, rewards: list[float]) -> None:
        remedy = f"finish the run with --max_steps={step - 1}" if step > 1 else "check the reward"
        super().__init__(
            f"skip_equal_groups can't fill step {step}, as the data has "
            f"{'too few mixed groups' if mixed else 'no mixed group'} left: it found {mixed} whose rewards differ, and "
            f"{len(rewards)} whose rewards are all equal, with a mean of {sum(rewards) / len(rewards):.3g}. "
            f"There is nothing to learn from those: {remedy}, or train on other data"
        )


class UnusableRow(Exception):
    """Skips one row of data. The builders count rows by `reason`, so they put a row's particulars in `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = detail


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

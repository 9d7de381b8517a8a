"""User errors, and how a command reports them."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Ends the command. The message names the file, row or key, the cause and the remedy."""


class UnusableRow(Exception):
    """Skips one row of data. The message is the reason."""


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


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def excerpt(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"

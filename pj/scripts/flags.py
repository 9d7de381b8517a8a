"""Command-line flags and start-up code shared by the scripts that run a judge or a generator."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pj.inference.options import JudgeOptions, LocalOptions, ServerOptions, SizeOptions, VerdictOptions
from pj.runtime.errors import exit_on_user_error
from pj.runtime.settings import Count, add_flags, flag_of


def new_parser(description: str) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)


def judge_parser(description: str, **ckpt: Any) -> argparse.ArgumentParser:
    """`ckpt` holds the argparse settings for --ckpt. A flag that is not given takes the Judge's default."""
    parser = new_parser(description)
    judge = parser.add_argument_group("the judge")
    kinds = "a run folder, a Hugging Face folder, a hub name, a LoRA adapter, or with --endpoint a model's name"
    judge.add_argument("--ckpt", help=kinds, **ckpt)
    add_flags(judge, VerdictOptions)
    naming = "any other layout's fields, as in question=query responses=a,b; or a FILE.py with columns(row)"
    parser.add_argument("--columns", nargs="+", action="extend", metavar="FIELD=COLUMN", help=naming)
    local = add_model_flags(parser, judge)
    local.add_argument("--ranks", type=flag_of(Count), help="processes to start (default: one per GPU)")
    return parser


def add_model_flags(parser: argparse.ArgumentParser, model: argparse._ArgumentGroup) -> argparse._ArgumentGroup:
    """Add the flags that a judge and a generator share, and return the group of a local model's."""
    local = parser.add_argument_group("a local model (several ranks share the work)")
    server = parser.add_argument_group("an OpenAI-compatible server (the key comes from OPENAI_API_KEY)")
    add_flags(model, SizeOptions)
    add_flags(local, LocalOptions)
    add_flags(server, ServerOptions)
    return local


def judge_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the Judge's options that were given as flags."""
    given = {name: getattr(arguments, name, None) for name in JudgeOptions.model_fields}
    return {name: value for name, value in given.items() if value is not None}


@contextmanager
def command() -> Iterator[None]:
    """Report user errors without a traceback. Under torchrun, also start the process group and the watchdog."""
    with exit_on_user_error(), ExitStack() as stack:
        if "WORLD_SIZE" in os.environ:
            from pj.runtime import devices  # only here, since importing torch takes seconds
            from pj.runtime.watchdog import watch

            stack.enter_context(devices.process_group())
            stack.enter_context(watch())
        yield

"""What the scripts that ask a model share: the flags that say which to use and how, and the way they start."""

import argparse
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pj.runtime.errors import exit_on_user_error

JUDGE_OPTIONS = (
    *("prompts", "max_pixels", "max_response_tokens"),
    *("base", "base_adapter", "engine", "engine_memory", "tensor_parallel", "max_prompt_tokens"),
    *("endpoint", "concurrency", "timeout", "retries"),
)


def non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected more than 0 and at most 1, not {text}")
    return float(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 0 or more, and less than 1, not {text}")
    return float(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected more than 0 seconds, not {text}")
    return float(text)


def temperature(text: str) -> float:
    if float(text) != 0 and not 0.01 <= float(text) <= 2:
        raise argparse.ArgumentTypeError(f"expected 0 for greedy decoding, or from 0.01 to 2, not {text}")
    return float(text)


def judge_parser(description: str, **ckpt: Any) -> argparse.ArgumentParser:
    """`ckpt` holds argparse's settings for that flag. Those left out of a command take the Judge's defaults."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    judge = parser.add_argument_group("the judge")
    kinds = "a run folder, a Hugging Face folder, a hub name, a LoRA adapter, or with --endpoint a model's name"
    judge.add_argument("--ckpt", help=kinds, **ckpt)
    judge.add_argument("--prompts", metavar="FILE", help="system messages to use in place of the judge's own")
    local = add_model_flags(parser, judge)
    local.add_argument("--ranks", type=positive_int, help="processes to start, without torchrun (default: one per GPU)")
    return parser


def add_model_flags(parser: argparse.ArgumentParser, model: argparse._ArgumentGroup) -> argparse._ArgumentGroup:
    """Returns the group of a local model's flags."""
    model.add_argument("--max_pixels", type=positive_int, help="scale larger images down (default: as in training)")
    model.add_argument("--max_response_tokens", type=positive_int, help="default: as in training, or else 32768")

    local = parser.add_argument_group("a local model (several ranks share the work)")
    local.add_argument("--base", help="the model that an adapter sits on (default: the one that it names)")
    local.add_argument("--base_adapter", help="an adapter to merge into that model first")
    local.add_argument("--engine", choices=["auto", "vllm", "torch"], help="default: auto")
    local.add_argument("--engine_memory", type=share, help="its share of the GPU (default: 0.8)")
    local.add_argument(
        "--tensor_parallel", type=positive_int, help="GPUs per vLLM engine (default: as in training, or else 1)"
    )
    local.add_argument("--max_prompt_tokens", type=positive_int, help="skip longer cases (default: 16384)")

    server = parser.add_argument_group("an OpenAI-compatible server (the key comes from OPENAI_API_KEY)")
    server.add_argument("--endpoint", metavar="URL", help="such as http://localhost:8000/v1")
    server.add_argument("--concurrency", type=positive_int, help="calls under way at once (default: 16)")
    server.add_argument("--timeout", type=seconds, help="seconds to wait for a reply (default: 1800)")
    server.add_argument("--retries", type=non_negative_int, help="further tries of a call that failed (default: 5)")
    return local


def judge_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in JUDGE_OPTIONS if (value := getattr(arguments, name, None)) is not None}


@contextmanager
def command() -> Iterator[None]:
    """Short errors; and under torchrun, ranks that work together and end together."""
    with exit_on_user_error(), ExitStack() as stack:
        if "WORLD_SIZE" in os.environ:
            from pj.runtime import devices  # only here, since importing torch takes seconds
            from pj.runtime.watchdog import watch

            stack.enter_context(devices.process_group())
            stack.enter_context(watch())
        yield

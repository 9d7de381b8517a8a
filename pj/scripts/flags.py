"""Command-line flags and start-up code shared by the scripts that run a judge or a generator."""

import argparse
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pj.runtime.errors import exit_on_user_error

JUDGE_OPTIONS = (
    *("prompts", "expected", "max_pixels", "max_response_tokens"),
    *("base", "base_adapter", "engine", "engine_memory", "tensor_parallel", "max_prompt_tokens", "stop_loops"),
    *("vllm_args", "endpoint", "concurrency", "timeout", "retries"),
)


def _number(kind: type, is_valid: Callable[[float], bool], expected: str) -> Callable[[str], Any]:
    """An argparse `type` for an int or a float within a range."""

    def parse(text: str) -> Any:
        with suppress(ValueError):
            if (kind is float or text.isdecimal()) and is_valid(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


non_negative_int = _number(int, lambda n: n >= 0, "a whole number")
positive_int = _number(int, lambda n: n >= 1, "a whole number of 1 or more")
share = _number(float, lambda x: 0 < x <= 1, "more than 0 and at most 1")
fraction = _number(float, lambda x: 0 <= x < 1, "0 or more, and less than 1")
seconds = _number(float, lambda x: 0 < x < math.inf, "more than 0 seconds")
temperature = _number(float, lambda x: x == 0 or 0.01 <= x <= 2, "0 for greedy decoding, or from 0.01 to 2")


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f'expected a JSON object, such as {{"kv_cache_dtype": "fp8"}}, not {text!r}')


def judge_parser(description: str, **ckpt: Any) -> argparse.ArgumentParser:
    """`ckpt` holds the argparse settings for --ckpt. A flag that is not given takes the Judge's default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    judge = parser.add_argument_group("the judge")
    kinds = "a run folder, a Hugging Face folder, a hub name, a LoRA adapter, or with --endpoint a model's name"
    judge.add_argument("--ckpt", help=kinds, **ckpt)
    judge.add_argument(
        "--prompts", metavar="FILE", help="system messages in place of the judge's own; its score format"
    )
    judge.add_argument("--expected", action="store_true", help="mean scores from the log-probs, and a confidence")
    naming = "any other layout's fields, as in question=query responses=a,b; or a FILE.py with columns(row)"
    parser.add_argument("--columns", nargs="+", action="extend", metavar="FIELD=COLUMN", help=naming)
    local = add_model_flags(parser, judge)
    local.add_argument("--ranks", type=positive_int, help="processes to start, without torchrun (default: one per GPU)")
    return parser


def add_model_flags(parser: argparse.ArgumentParser, model: argparse._ArgumentGroup) -> argparse._ArgumentGroup:
    """Returns the group of a local model's flags."""
    model.add_argument("--max_pixels", type=positive_int, help="scale larger images down (default: as in training)")
    model.add_argument("--max_response_tokens", type=positive_int, help="default: as in training, or else 32768")

    local = parser.add_argument_group("a local model (several ranks share the work)")
    local.add_argument("--base", help="the adapter's base model (default: the one in its config)")
    local.add_argument("--base_adapter", help="an adapter to merge into that model first")
    local.add_argument("--engine", choices=["auto", "vllm", "torch"], help="default: auto")
    local.add_argument("--engine_memory", type=share, help="the engine's fraction of GPU memory (default: 0.8)")
    local.add_argument(
        "--tensor_parallel", type=positive_int, help="GPUs per vLLM engine (default: as in training, or else 1)"
    )
    local.add_argument("--vllm_args", type=json_object, metavar="JSON", help="further arguments for vllm.LLM")
    local.add_argument("--max_prompt_tokens", type=positive_int, help="skip longer cases (default: 16384)")
    local.add_argument("--stop_loops", action="store_true", help="cut off a reply that keeps repeating itself")

    server = parser.add_argument_group("an OpenAI-compatible server (the key comes from OPENAI_API_KEY)")
    server.add_argument("--endpoint", metavar="URL", help="such as http://localhost:8000/v1")
    server.add_argument("--concurrency", type=positive_int, help="concurrent requests (default: 16)")
    server.add_argument("--timeout", type=seconds, help="seconds to wait for a reply (default: 1800)")
    server.add_argument("--retries", type=non_negative_int, help="retries of a failed request (default: 5)")
    return local


def judge_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in JUDGE_OPTIONS if (value := getattr(arguments, name, None)) is not None}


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

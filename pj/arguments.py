"""The command-line flags that say which judge to use and how: those of both sample.py and evaluate.py."""

import argparse
from typing import Any

JUDGE_OPTIONS = ("engine", "engine_memory", "prompts", "max_pixels", "max_prompt_tokens", "max_response_tokens")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected more than 0 and at most 1, not {text}")
    return float(text)


def judge_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    judge = parser.add_argument_group("the judge")
    judge.add_argument(
        "--ckpt", required=True, help="a run folder, a Hugging Face folder, a hub name or a LoRA adapter"
    )
    judge.add_argument("--base", help="the model that an adapter sits on (default: the one that it names)")
    judge.add_argument("--base_adapter", help="an adapter to merge into that model first")
    judge.add_argument("--engine", choices=["auto", "vllm", "torch"], default="auto")
    judge.add_argument("--engine_memory", type=share, default=0.8, help="its share of the GPU (default: 0.8)")
    judge.add_argument("--prompts", metavar="FILE", help="system messages to use in place of the judge's own")
    judge.add_argument("--max_pixels", type=positive, help="scale larger images down (default: as in training)")
    judge.add_argument("--max_prompt_tokens", type=positive, help="skip longer cases (default: 16384)")
    judge.add_argument("--max_response_tokens", type=positive, help="default: as in training, or else 32768")
    return parser


def judge_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in JUDGE_OPTIONS}

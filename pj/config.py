"""The settings of a training run: one dataclass, filled from a Python file and the command line."""

import argparse
import difflib
import json
import math
import os
import runpy
import symtable
import sys
import traceback
import types
from collections import ChainMap
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field, fields, replace
from itertools import dropwhile
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from pj import grpo
from pj.reward import REWARDS
from pj.runtime import HOME
from pj.runtime.errors import UserError, warn
from pj.runtime.user_functions import CheckedLoss, checked_advantages, name_of, parameters_of
from pj.runtime.vllm_args import check_vllm_args

T = TypeVar("T")
Names = str | list[str]

BENCHMARKS = (  # each is a file in pj/evals/benchmarks/
    *("perception", "audit", "preference", "compare"),  # on your own cases
    *("mllm-judge", "judgebias", "vl-rewardbench", "mm-rewardbench", "mm-rlhf"),
)
OLDER_KEYS = {f"warmup_{name}": f"sft_{name}" for name in ("steps", "data", "own_answers", "batch_size", "lr")}
SHIPPED = {path.stem: path for path in sorted(HOME.glob("configs/*.py"))}


@dataclass
class Config:
    """The defaults are the paper's, for Qwen3-VL-4B. Counts of prompts are global, whatever the number of ranks."""

    # What to train, on what
    model: str = "Qwen/Qwen3-VL-4B-Thinking"  # hub name or folder
    base_adapter: str | None = None  # a LoRA adapter, merged into the model before training starts
    train_data: str | list[str] = "sjpark5800/PPJD_3k"  # file, folder or hub dataset, or several
    val_data: str | list[str] | None = "sjpark5800/PPJD_3k"  # None turns validation off
    columns: dict[str, Names] | list[str] | str | Callable[..., Any] | None = None  # "question=query", or f(row)
    prompts: str | None = None  # a file of system messages in place of ours, and their verdict format
    prepare: Callable[["Config"], None] | None = None  # called first, on every rank, to make the data or the model
    freeze_vision: bool = False  # the vision tower and its projection into the language model
    lora_rank: int = 0  # train only an adapter on the language model's linear layers; 0 trains the weights themselves
    lora_alpha: float | None = None  # the adapter is scaled by lora_alpha / lora_rank; None makes that 1

    # The run
    out_dir: str = "runs/judge"  # running the same command again resumes from here
    seed: int = 0
    epochs: int = 1
    max_steps: int | None = None  # stop here if the epochs last longer
    eval_every: int = 2  # also before the first step and after the last
    save_every: int = 30  # also after the last step, at a new best, and on SIGTERM or Ctrl-C. SFT saves as often
    keep_checkpoints: int = 2  # how many of the latest to keep, besides the best
    best_metric: str = "val/reward"  # the logged metric whose highest value chooses best/
    wandb_project: str | None = None  # log to this Weights & Biases project too
    benchmarks: list[str] = field(default_factory=lambda: ["perception"])  # what `evaluate.py --ckpt` runs

    # Sampling
    engine: Literal["auto", "vllm", "torch"] = "auto"  # auto: vLLM where it is installed and there is a GPU
    engine_memory: float = 0.5  # the engine's share of each GPU's memory while it samples
    tensor_parallel: int = 1  # GPUs per vLLM engine
    vllm_args: dict[str, Any] | None = None  # further arguments for vllm.LLM, such as drafts or an FP8 cache
    prompts_per_step: int = 64
    group_size: int = 5  # samples per prompt
    orders: int = 1  # show each case in so many orders of its responses, in one update. Each counts as a prompt
    temperature: float = 1.0
    top_p: float = 0.95
    top_k: int = 20  # 0 keeps every token
    max_prompt_tokens: int = 4096  # images included; longer rows are skipped, never cut
    max_response_tokens: int = 32768
    max_pixels: int | None = None  # larger images are scaled down; None keeps the model's own limit

    # Learning
    reward: Literal["ranking", "pair", "rating"] | Callable[..., Any] = "ranking"  # or f(completion, target)
    advantages: Callable[..., Any] = grpo.advantages  # f(rewards), for one group. It may name case_rewards too
    policy_loss: Callable[..., Any] = grpo.policy_loss  # f(logprobs, old_logprobs, advantage), for one sample
    loss_mean: Literal["tokens", "samples", "constant"] = "tokens"  # see grpo.mean
    skip_equal_groups: bool = False  # replace groups whose rewards are all equal with fresh ones
    prompts_per_update: int = 16  # a step makes prompts_per_step / prompts_per_update optimizer updates
    lr: float = 7.5e-7
    lr_schedule: Callable[[int, int], float] = grpo.lr_schedule  # f(step, steps): the factor on lr
    kl_coef: float = 0.01  # at 0 no reference model is loaded
    micro_batch_tokens: int = 16384  # per rank and pass; changes memory, never the result
    activation_checkpointing: bool = True  # less memory for a third more compute
    offload_reference: bool = False  # keep the reference model in host memory
    offload_optimizer: bool = False  # keep Adam's moments in host memory

    # Less waiting for the longest sample. These change the result
    carry_over: int = 0  # groups in flight beyond prompts_per_step; unfinished ones continue in the next step
    max_staleness: int = 4  # the most steps that a carried group may wait before it is trained on
    importance_cap: float | None = None  # weight each token's loss by min(old probability / sampler's, this)
    stop_loops: bool = False  # cut off a sample that keeps repeating itself

    # SFT before GRPO: to teach the verdict format, and with sft_labels the true verdicts
    sft_steps: int = 0
    sft_data: str | None = None  # None: train_data. The target is a row's `completion`, or else is written for it
    sft_labels: bool = False  # a written target has the true scores, in place of random ones
    sft_own_answers: bool = False  # use the model's own answer to the question as the target's thinking
    sft_batch_size: int = 16
    sft_lr: float = 1e-5

    files: tuple[Path, ...] = field(default=(), compare=False)  # not a key: the config files that this was read from

    def __post_init__(self) -> None:
        for key, kind in TYPES.items():
            if not _fits(getattr(self, key), kind):
                raise UserError(f"{key} = {getattr(self, key)!r}: expected {_describe(kind)}")
            if isinstance(getattr(self, key), tuple):  # it would differ from its stored form
                setattr(self, key, list(getattr(self, key)))
        if not callable(self.columns):
            self.columns = json.loads(json.dumps(self.columns))  # the same, for tuples inside it
        if self.vllm_args:
            check_vllm_args(self.vllm_args, will_sync=True)
        names: dict[int, Any] = {id(reward.function): name for name, reward in REWARDS.items()}
        self.reward = names.get(id(self.reward), self.reward)  # pair_reward means "pair"
        for keys, is_valid, expected in LIMITS:
            for key in keys.split():
                value = getattr(self, key)
                if value is not None and not is_valid(value):
                    raise UserError(f"{key} = {value!r}: expected {expected}")
        if {"case", "tokens"} & set(parameters_of(self.reward)[:2]):
            raise UserError("a reward's first two parameters are the completion and the target: put the others after")
        if self.prompts_per_step % self.prompts_per_update:
            raise UserError(
                f"prompts_per_step = {self.prompts_per_step} is not a multiple of "
                f"prompts_per_update = {self.prompts_per_update}: change one of them"
            )
        for key in ("prompts_per_update", "carry_over"):
            if getattr(self, key) % self.orders:
                raise UserError(
                    f"{key} = {getattr(self, key)} is not a multiple of orders = {self.orders}. "
                    "A case's orders stay together, and each counts as a prompt: change one of them"
                )
        if self.sft_labels and not self.sft_steps:
            raise UserError("sft_labels is for the SFT stage, and sft_steps = 0: set it, or turn sft_labels off")
        if self.best_metric != Config.best_metric and self.best_metric.startswith("val/") and self.val_data is None:
            raise UserError(f"best_metric = {self.best_metric!r} needs validation: give val_data")
        if self.best_metric == "val/order_consistency" and self.orders == 1:
            raise UserError("best_metric = 'val/order_consistency' is logged only with several orders: set orders")
        if self.best_metric.endswith("mean_error"):
            raise UserError(
                "best_metric chooses the highest value, so use 'val/reward', which rises as the error falls"
            )
        if self.reward == "rating" and self.orders > 1:
            raise UserError("reward = 'rating' shows one response, which has no other order: set orders = 1")
        if self.reward == "rating" and self.benchmarks == ["perception"]:  # the default, which needs rankings
            self.benchmarks = ["preference"]
        if self.carry_over > self.max_staleness * self.prompts_per_step:
            raise UserError(
                f"carry_over = {self.carry_over} groups can't all be trained on within max_staleness = "
                f"{self.max_staleness} steps of {self.prompts_per_step}: lower carry_over, or raise max_staleness"
            )

    def subset(self, kind: type[T]) -> T:
        """A smaller dataclass, filled from the keys of the same names."""
        return kind(**{entry.name: getattr(self, entry.name) for entry in fields(kind)})  # type: ignore[arg-type]

    def with_checks(self) -> "Config":
        """A copy in which a mistake in the config's own tensor functions is a UserError."""
        wrappers: dict[str, Any] = {"advantages": checked_advantages, "policy_loss": CheckedLoss}
        own = [key for key in wrappers if getattr(self, key) is not getattr(grpo, key)]
        return replace(self, **{key: wrappers[key](getattr(self, key)) for key in own})

    def to_json(self) -> dict[str, Any]:
        """Functions are stored by name. A renamed key is there under both names, for programs that read the older."""
        values = {key: getattr(self, key) for key in TYPES}
        stored = {key: name_of(value) if callable(value) else value for key, value in values.items()}
        return stored | {older: stored[key] for older, key in OLDER_KEYS.items()}


for older, key in OLDER_KEYS.items():  # a config's `prepare` may read them
    setattr(Config, older, property(attrgetter(key)))

TYPES: dict[str, Any] = {entry.name: entry.type for entry in fields(Config) if entry.name != "files"}
ACCEPTED = TYPES | {older: TYPES[key] for older, key in OLDER_KEYS.items()}
KEYS = [*ACCEPTED, "base"]
TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    str: "a string",
    bool: "True or False",
    list: "a list of names",
    dict: "a dict",
    Callable: "a function in the config file",
    types.NoneType: "None",
}
LIMITS: list[tuple[str, Callable[[Any], bool], str]] = [
    ("epochs eval_every save_every prompts_per_step prompts_per_update", lambda n: n >= 1, "1 or more"),
    ("max_prompt_tokens max_response_tokens micro_batch_tokens sft_batch_size", lambda n: n >= 1, "1 or more"),
    ("keep_checkpoints tensor_parallel orders", lambda n: n >= 1, "1 or more"),
    ("seed max_steps top_k lr kl_coef lora_rank sft_steps sft_lr", lambda n: n >= 0, "0 or more"),
    ("carry_over max_staleness", lambda n: n >= 0, "0 or more"),
    ("importance_cap", lambda cap: cap >= 1, "1 or more, since a token from the current weights has weight 1"),
    ("lora_alpha", lambda alpha: alpha > 0, "more than 0"),
    ("group_size", lambda n: n >= 2, "2 or more, since a sample is compared with the rest of its group"),
    ("temperature", lambda t: t >= 0.01, "0.01 or more, since greedy samples are all alike"),
    ("top_p engine_memory", lambda share: 0 < share <= 1, "more than 0 and at most 1"),
    ("max_pixels", lambda n: n >= 1024, "1024 or more: it is an area, width times height"),
    ("train_data val_data", lambda names: len(names) > 0 and all(names), "one name or more"),
    ("benchmarks", lambda names: set(names) <= set(BENCHMARKS), f"names among {', '.join(BENCHMARKS)}"),
]


def from_command_line(argv: list[str] | None = None) -> tuple[Config, bool]:
    """The config that the arguments describe, and whether this is a dry run."""
    parser = argparse.ArgumentParser(
        description="Train a judge with GRPO.",
        usage="%(prog)s CONFIG [--key=value ...] [--dry_run]",
        epilog=f"keys (see docs/config.md): {', '.join(TYPES)}",
        allow_abbrev=False,
    )
    parser.add_argument("config", nargs="?", help=f"a Python file of settings, or one of {', '.join(SHIPPED)}")
    parser.add_argument("--base", help="a recipe to build on, in place of CONFIG's last base")
    parser.add_argument(
        "--dry_run", action="store_true", help="check the data, estimate the memory and the time, and stop"
    )
    for key, kind in ACCEPTED.items():
        bare = {"nargs": "?", "const": "True"} if kind is bool else {"nargs": "+"} if key == "columns" else {}
        parser.add_argument(f"--{key}", help=argparse.SUPPRESS, **bare)  # type: ignore[arg-type]
    arguments, unknown = parser.parse_known_args(argv)
    for word in unknown:
        if word.startswith("--"):
            raise _unknown_key(word[2:].partition("=")[0], "the command line")
    if unknown or arguments.config is None:
        raise UserError(f"give one config, then overrides as --key=value: {parser.prog} tiny --lr=3e-4")
    given = {key: text for key, text in vars(arguments).items() if key in ACCEPTED and text is not None}
    overrides = with_current_keys({key: _parse(text, ACCEPTED[key]) for key, text in given.items()}, "the command line")
    layers, paths = _read_with_bases(arguments.config, arguments.base)
    layers.insert(0, overrides)
    try:
        config = Config(**ChainMap(*layers), files=tuple(paths))
    except UserError as error:
        raise UserError(f"{arguments.config}{' with its overrides' if overrides else ''}: {error}") from None
    where_val_is_set = ChainMap(*dropwhile(lambda layer: "val_data" not in layer, layers))
    if config.val_data and ChainMap(*layers).get("train_data") != where_val_is_set.get("train_data"):
        warn(f"it trains on {config.train_data}, but validates on {config.val_data}. Set val_data too, or to None")
    return config, arguments.dry_run


def with_current_keys(settings: dict[str, Any], where: str) -> dict[str, Any]:
    """The settings, with each older name of a key replaced by today's."""
    for older, key in OLDER_KEYS.items():
        if older in settings and key in settings and settings[older] != settings[key]:
            raise UserError(f"{where}: {older} is an older name for {key}, and their values differ. Keep only {key}")
    return {OLDER_KEYS.get(key, key): value for key, value in settings.items()}


def _read_with_bases(name: str, recipe: str | None) -> tuple[list[dict[str, Any]], list[Path]]:
    """Give the settings of a config and then of each `base`, and their files. `recipe` replaces the last base."""
    paths = [_find(name, Path())]
    files = [_read_file(str(paths[0]))]
    while (base := files[-1].pop("base", None)) is not None:
        try:
            paths.append(_find(str(base), paths[-1].parent))
        except UserError as error:
            raise UserError(f"{paths[-1]}: its base {error}") from None
        if any(map(paths[-1].samefile, paths[:-1])):
            raise UserError(f"{' builds on '.join(map(str, paths))}, which is a circle: change a `base`")
        files.append(_read_file(str(paths[-1])))
    if recipe:
        bases, more_paths = _read_with_bases(recipe, None)
        return [*(files[:-1] or files), *bases], paths + more_paths
    return files, paths


def _find(name: str, folder: Path) -> Path:
    """A file of that name comes before a shipped config."""
    path = folder / name if (folder / name).is_file() else SHIPPED.get(name)
    if path is None:
        raise UserError(f"{name}: no such config file. Give a path, or one of the shipped {', '.join(SHIPPED)}")
    return path


def _read_file(path: str) -> dict[str, Any]:
    sys.path.append(str(Path(path).resolve().parent))  # so that it can import a reward from the file beside it
    try:
        with redirect_stdout(sys.stderr):  # stdout is for a dry run's JSON
            names = runpy.run_path(path)
        symbols = symtable.symtable(Path(path).read_text("utf-8-sig"), path, "exec").get_symbols()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{where}: {type(error).__name__}: {error}. A config must run as Python") from None
    for symbol in symbols:
        key = symbol.get_name()
        if symbol.is_assigned() and key in names and key not in KEYS and not key.startswith("_"):
            raise _unknown_key(key, path)
    # `from random import seed` sets nothing, though `from mine import reward` does.
    imported = names.keys() - {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
    unfit = {key for key in imported if _is_code(names[key]) and not _fits(names[key], TYPES.get(key, str))}
    return with_current_keys({key: names[key] for key in KEYS if key in names and key not in unfit}, path)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType)


def _unknown_key(key: str, where: str) -> UserError:
    nearest = difflib.get_close_matches(key, [*KEYS, "dry_run"], n=1, cutoff=0)[0]
    nearest = {"learning_rate": "lr"}.get(key, OLDER_KEYS.get(nearest, nearest))
    return UserError(f"{where}: unknown key '{key}'. Did you mean '{nearest}'? docs/config.md lists the keys")


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def _parse(text: Any, kind: Any) -> Any:
    """Read an override as its key's type. Text that doesn't fit is left for Config to refuse."""
    options = _options(kind)
    if isinstance(text, list):
        return text
    if types.NoneType in options and text.lower() == "none":
        return None
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    could_be_a_list = list[str] in options and ("," in text or text.startswith("[")) and not os.path.exists(text)
    if get_origin(kind) is list or could_be_a_list:
        return [name.strip(" '\"") for name in text.strip("[]").split(",") if name.strip()]
    try:
        if dict[str, Any] in options:
            return json.loads(text)
        return int(text) if int in options else float(text) if float in options else text
    except ValueError:
        return text


def _fits(value: Any, kind: Any) -> bool:
    options = _options(kind)
    if len(options) > 1:
        return any(_fits(value, option) for option in options)
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is Callable:
        return callable(value)
    if get_origin(kind) is list:
        return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    if get_origin(kind) is dict:
        return isinstance(value, dict) and all(_fits(item, get_args(kind)[1]) for item in value.values())
    if kind is Any:
        return True
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is kind and value != ""


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    options = _options(kind)
    if len(options) > 1:
        return " or ".join(map(_describe, options))
    return TYPE_NAMES[get_origin(kind) or kind]

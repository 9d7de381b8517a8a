"""The settings of a training run. pj/config_files.py fills them from a Python file and the command line."""

from dataclasses import field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StrictFloat, StrictInt
from pydantic.dataclasses import dataclass

from pj import grpo
from pj.reward import pair_reward, ranking_reward
from pj.runtime.errors import UserError
from pj.runtime.settings import Count, Fraction, Names, Natural, NonNegative, Share
from pj.runtime.user_functions import Function, checked_loss, parameters_of
from pj.runtime.vllm_args import check_vllm_args

Sources = str | Annotated[Names, Field(min_length=1)]

BENCHMARKS = (  # each is a file in pj/evals/benchmarks/
    *("perception", "audit", "preference", "compare"),  # on your own cases
    *("mllm-judge", "judgebias", "vl-rewardbench", "mm-rewardbench", "mm-rlhf"),
)


@dataclass(config=ConfigDict(extra="forbid", allow_inf_nan=False, str_min_length=1))
class Config:
    """The defaults are the paper's, for Qwen3-VL-4B. Counts of prompts are global, whatever the number of ranks."""

    # What to train, on what
    model: str = "Qwen/Qwen3-VL-4B-Thinking"  # hub name or folder
    base_adapter: str | None = None  # a LoRA adapter, merged into the model before training starts
    train_data: Sources = "sjpark5800/PPJD_3k"  # file, folder or hub dataset, or several
    val_data: Sources | None = "sjpark5800/PPJD_3k"  # None turns validation off
    columns: dict[str, str | Names] | Names | str | Function | None = None  # see docs/data.md
    max_skipped: Fraction = 0.2  # stop if a larger share of the rows is unusable
    prompts: str | None = None  # a file of system messages in place of ours, and their verdict format
    prepare: Function | None = None  # called first, on every rank, to make the data or the model
    freeze_vision: bool = False  # the vision tower and its projection into the language model
    lora_rank: Natural = 0  # above 0, only an adapter on the language model's linear layers is trained
    lora_alpha: Annotated[StrictFloat, Field(gt=0)] | None = None  # scale = alpha / rank; None gives 1

    # The run
    out_dir: str = "runs/judge"  # running the same command again resumes from here
    seed: Natural = 0
    epochs: Count = 1
    max_steps: Natural | None = None  # stop here if the epochs last longer
    eval_every: Count = 10  # steps between validations, besides the first and the last. The paper's is 2
    save_every: Count = 30  # also after the last step, at a new best, and on SIGTERM or Ctrl-C. SFT saves as often
    keep_checkpoints: Count = 2  # how many of the latest to keep, besides the best
    best_metric: str = "val/reward"  # the logged metric whose highest value chooses best/
    wandb_project: str | None = None  # log to this Weights & Biases project too
    benchmarks: Names = field(default_factory=lambda: ["perception"])  # what `evaluate.py --ckpt` runs

    # Sampling
    engine: Literal["auto", "vllm", "torch"] = "auto"  # auto: vLLM where it is installed and there is a GPU
    engine_memory: Share = 0.5  # the engine's share of each GPU's memory while it samples
    tensor_parallel: Count = 1  # GPUs per vLLM engine
    vllm_args: dict[str, Any] | None = None  # further arguments for vllm.LLM, such as drafts or an FP8 cache
    prompts_per_step: Count = 64
    group_size: Annotated[StrictInt, Field(ge=2)] = 5  # samples per prompt, which are compared with each other
    orders: Count = 1  # show each case in so many orders of its responses, in one update. Each counts as a prompt
    temperature: Annotated[StrictFloat, Field(ge=0.01)] = 1.0  # above 0, as greedy samples are all alike
    top_p: Share = 0.95
    top_k: Natural = 20  # 0 keeps every token
    max_prompt_tokens: Count = 4096  # images included; longer rows are skipped, never cut
    max_response_tokens: Count = 32768
    max_pixels: Annotated[StrictInt, Field(ge=1024)] | None = None  # larger images are scaled down to this area

    # Learning
    reward: Literal["ranking", "pair", "rating"] | Function = "ranking"  # or f(completion, target)
    advantages: Function = grpo.advantages  # f(rewards), for one group. It may name case_rewards too
    policy_loss: Function = grpo.policy_loss  # f(logprobs, old_logprobs, advantage), for one sample
    loss_mean: Literal["tokens", "samples", "constant"] = "tokens"  # see grpo.mean
    skip_equal_groups: bool = False  # replace groups whose rewards are all equal with fresh ones
    prompts_per_update: Count = 16  # a step makes prompts_per_step / prompts_per_update optimizer updates
    lr: NonNegative = 7.5e-7
    lr_schedule: Function = grpo.lr_schedule  # f(step, steps): the factor on lr
    kl_coef: NonNegative = 0.01  # at 0 no reference model is loaded
    micro_batch_tokens: Count = 16384  # per rank and pass; changes memory, never the result
    activation_checkpointing: bool = True  # less memory for a third more compute
    offload_reference: bool = False  # keep the reference model in host memory
    offload_optimizer: bool = False  # keep Adam's moments in host memory

    # Less waiting for the longest sample. These change the result
    carry_over: Natural = 0  # groups in flight beyond prompts_per_step; unfinished ones continue in the next step
    max_staleness: Natural = 4  # the most steps that a carried group may wait before it is trained on
    importance_cap: Annotated[StrictFloat, Field(ge=1)] | None = None  # the cap on a token's importance weight
    stop_loops: bool = False  # cut off a sample that keeps repeating itself

    # SFT before GRPO: to teach the verdict format, and the true verdicts
    sft_steps: Natural = 0
    sft_data: str | None = None  # None: train_data. The target is a row's `completion`, or else is written for it
    sft_labels: bool | None = None  # written targets have the true scores, not random ones. None: if the row has any
    sft_own_answers: bool = False  # use the model's own answer to the question as the target's thinking
    sft_batch_size: Count = 16
    sft_lr: NonNegative = 1e-5

    files: tuple[Path, ...] = field(default=(), compare=False)  # the config files that were read. Not a key

    def __post_init__(self) -> None:
        if self.reward in (ranking_reward, pair_reward):  # so that `reward = pair_reward` also shows two responses
            self.reward = "pair" if self.reward is pair_reward else "ranking"
        if self.reward == "rating" and self.benchmarks == ["perception"]:  # the default, which needs rankings
            self.benchmarks = ["preference"]
        check_vllm_args(self.vllm_args or {}, will_sync=True)
        self._check_batch_sizes()
        self._check_purposes()

    @property
    def responses_shown(self) -> int | None:
        """How many of a case's responses the reward takes, or None for all."""
        return None if callable(self.reward) else {"pair": 2, "rating": 1}.get(self.reward)

    def _check_batch_sizes(self) -> None:
        """A step is split evenly into updates, and all the orders of a case stay together."""
        multiples = {"prompts_per_step": "prompts_per_update", "prompts_per_update": "orders", "carry_over": "orders"}
        for key, divisor in multiples.items():
            if getattr(self, key) % getattr(self, divisor):
                raise UserError(
                    f"{key} = {getattr(self, key)} is not a multiple of {divisor} = {getattr(self, divisor)}: "
                    "change one of them"
                )
        if self.carry_over > self.max_staleness * self.prompts_per_step:
            raise UserError(
                f"carry_over = {self.carry_over} groups can't all be trained on within max_staleness = "
                f"{self.max_staleness} steps of {self.prompts_per_step}: lower carry_over, or raise max_staleness"
            )

    def _check_purposes(self) -> None:
        """Refuse a setting that can't do what it was set for."""
        if not set(self.benchmarks) <= set(BENCHMARKS):
            raise UserError(f"benchmarks = {self.benchmarks!r}: expected names among {', '.join(BENCHMARKS)}")
        if {"case", "tokens"} & set(parameters_of(self.reward)[:2]):
            raise UserError("a reward's first two parameters are the completion and the target: put the others after")
        if self.reward == "rating" and self.orders > 1:
            raise UserError("reward = 'rating' shows one response, which has no other order: set orders = 1")
        if self.sft_labels and not self.sft_steps:
            raise UserError("sft_labels is for the SFT stage, and sft_steps = 0: set it, or turn sft_labels off")
        if self.best_metric != Config.best_metric and self.best_metric.startswith("val/") and self.val_data is None:
            raise UserError(f"best_metric = {self.best_metric!r} needs validation: give val_data")
        if self.best_metric == "val/order_consistency" and self.orders == 1:
            raise UserError("best_metric = 'val/order_consistency' is logged only with several orders: set orders")
        if self.best_metric.endswith("mean_error"):
            raise UserError("best_metric chooses the highest value: use 'val/reward', which rises as the error falls")

    def with_checks(self) -> "Config":
        """Return a copy that checks the results of the config's own policy_loss."""
        return (
            self if self.policy_loss is grpo.policy_loss else replace(self, policy_loss=checked_loss(self.policy_loss))
        )

    def to_json(self) -> dict[str, Any]:
        """Return the keys and their values, with each function as its name."""
        values = {key: getattr(self, key) for key in TYPES}
        names = {
            key: getattr(value, "__name__", type(value).__name__) for key, value in values.items() if callable(value)
        }
        return values | names


TYPES: dict[str, Any] = {entry.name: entry.type for entry in fields(Config) if entry.name != "files"}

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
from pj.runtime.user_functions import Function, checked_loss
from pj.runtime.vllm_args import check_vllm_args

Sources = str | Annotated[Names, Field(min_length=1)]

BENCHMARKS = (  # each is a file in pj/evals/benchmarks/
    *("perception", "audit", "preference", "compare"),  # on your own cases
    *("mllm-judge", "judgebias", "vl-rewardbench", "mm-rewardbench", "mm-rlhf"),
)

# These affect a run's length, speed, logging and rounding. Changing any other key would make it a different run.
MAY_CHANGE_ON_RESUME = {
    *("out_dir", "epochs", "max_steps", "save_every", "keep_checkpoints", "eval_every", "val_data", "benchmarks"),
    *("best_metric", "max_skipped", "wandb_project", "prepare", "engine", "engine_memory", "tensor_parallel"),
    *("vllm_args", "micro_batch_tokens", "activation_checkpointing", "offload_reference", "offload_optimizer"),
}


@dataclass(config=ConfigDict(extra="forbid", allow_inf_nan=False, str_min_length=1, use_attribute_docstrings=True))
class Config:
    """The defaults are the paper's, for Qwen3-VL-4B. Counts of prompts are for all ranks together.

    The keys' descriptions are also train.py's --help, and tools/config_table.py copies them into docs/config.md.
    """

    # What to train, on what
    model: str = "Qwen/Qwen3-VL-4B-Thinking"
    """A hub name, a model's folder or a run folder."""
    base_adapter: str | None = None
    """A LoRA adapter to merge into the model first."""
    train_data: Sources = "sjpark5800/PPJD_3k"
    """A file, folder or hub data set, or a list of them (`a,b` as a flag)."""
    val_data: Sources | None = "sjpark5800/PPJD_3k"
    """`None` turns validation off. If you replace only `train_data`, this is its validation split, if any."""
    columns: dict[str, str | Names] | Names | str | Function | None = None
    """Your table's names for the fields, or a function that converts a row."""
    max_skipped: Fraction = 0.2
    """Stop if a larger share of the rows is unusable."""
    prompts: str | None = None
    """A file with your own system messages and verdict format."""
    prepare: Function | None = None
    """A function of the config that every rank calls first, to make data or a model."""
    freeze_vision: bool = False
    """Freeze the vision tower and its projection."""
    lora_rank: Natural = 0
    """Above 0, train only an adapter of this rank."""
    lora_alpha: Annotated[StrictFloat, Field(gt=0)] | None = None
    """The adapter is scaled by alpha / rank, or else by 1."""

    # The run
    out_dir: str = "runs/judge"
    """The run folder, which all ranks must see."""
    seed: Natural = 0
    """Seeds the order of rows and responses, and every sample."""
    epochs: Count = 1
    """Passes over the data. Each drops its last partial step."""
    max_steps: Natural | None = None
    """A limit on GRPO's steps. 0 runs only SFT."""
    eval_every: Count = 10
    """Steps between validations, besides the first and last. The paper has 2."""
    save_every: Count = 30
    """Steps between checkpoints, in SFT too."""
    keep_checkpoints: Count = 2
    """Checkpoints to keep besides the best."""
    best_metric: str = "val/reward"
    """The metric whose highest value chooses `best/`."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    benchmarks: Names = field(default_factory=lambda: ["perception"])
    """What `evaluate.py` runs by default. For ratings it is `preference`."""

    # Sampling
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`vllm` or `torch`. `auto` takes vLLM if it and a GPU are there."""
    engine_memory: Share = 0.5
    """The engine's share of each GPU while it samples."""
    tensor_parallel: Count = 1
    """GPUs per vLLM engine."""
    vllm_args: dict[str, Any] | None = None
    """Further arguments for `vllm.LLM` (JSON as a flag)."""
    prompts_per_step: Count = 64
    """Prompts sampled in a step."""
    group_size: Annotated[StrictInt, Field(ge=2)] = 5
    """Samples per prompt."""
    orders: Count = 1
    """Show each case in so many orders. Each counts as a prompt."""
    temperature: Annotated[StrictFloat, Field(ge=0.01)] = 1.0
    """Applies to sampling and to the trained log-probs."""
    top_p: Share = 0.95
    """Sample among the likeliest tokens, up to this probability."""
    top_k: Natural = 20
    """Sample among so many tokens, or all for 0."""
    max_prompt_tokens: Count = 4096
    """Longer rows, counting images, are skipped and never cut."""
    max_response_tokens: Count = 32768
    """A completion is cut off here."""
    max_pixels: Annotated[StrictInt, Field(ge=1024)] | None = None
    """Scale larger images down to this area (for SmolVLM, to whole tiles)."""

    # Learning
    reward: Literal["ranking", "pair", "rating"] | Function = "ranking"
    """`ranking`, `pair`, `rating` or a function."""
    advantages: Function = grpo.advantages
    """A function from a group's rewards to its advantages."""
    policy_loss: Function = grpo.policy_loss
    """A function that gives a sample's loss for each token."""
    loss_mean: Literal["tokens", "samples", "constant"] = "tokens"
    """Average over `tokens`, over `samples`, or by a `constant`: samples times `max_response_tokens`."""
    skip_equal_groups: bool = False
    """Replace groups whose rewards are all equal."""
    prompts_per_update: Count = 16
    """Prompts in each optimizer update."""
    lr: NonNegative = 7.5e-7
    """AdamW's learning rate."""
    lr_schedule: Function = grpo.lr_schedule
    """A function that gives each step's factor on `lr`."""
    kl_coef: NonNegative = 0.01
    """The weight of the KL term. At 0, no reference model is loaded."""
    micro_batch_tokens: Count = 16384
    """Tokens per rank and pass. It changes memory, never the result."""
    activation_checkpointing: bool = True
    """Use less memory, for a third more compute."""
    offload_reference: bool = False
    """Keep the reference model in host memory."""
    offload_optimizer: bool = False
    """Keep Adam's moments in host memory."""

    # Less waiting for the longest sample. These change the result
    carry_over: Natural = 0
    """Sample so many extra groups, and finish slow ones in the next step."""
    max_staleness: Natural = 4
    """The most steps that such a group may wait."""
    importance_cap: Annotated[StrictFloat, Field(ge=1)] | None = None
    """The cap on a token's importance weight. 2 is usual."""
    stop_loops: bool = False
    """Cut off a sample that repeats itself. Validation always does."""

    # Supervised fine-tuning, before GRPO
    sft_steps: Natural = 0
    """Steps of supervised fine-tuning (SFT) before GRPO."""
    sft_data: str | None = None
    """SFT's rows, if they aren't `train_data`."""
    sft_labels: bool | None = None
    """Teach the true scores. `None` does so for rows with a label."""
    sft_own_answers: bool = False
    """Use the model's own answer to the question as the thinking."""
    sft_batch_size: Count = 16
    """Examples per SFT step."""
    sft_lr: NonNegative = 1e-5
    """SFT's peak rate. It rises over the first 5% of steps and falls over the last 25%."""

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
        if self.reward == "rating" and self.orders > 1:
            raise UserError("reward = 'rating' shows one response, which has no other order: set orders = 1")
        if self.sft_labels and not self.sft_steps:
            raise UserError("sft_labels is for the SFT stage, and sft_steps = 0: set it, or turn sft_labels off")
        if self.best_metric != Config.best_metric and self.best_metric.startswith("val/") and self.val_data is None:
            raise UserError(f"best_metric = {self.best_metric!r} needs validation: give val_data")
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
DESCRIPTIONS: dict[str, str] = {key: vars(Config)["__pydantic_fields__"][key].description for key in TYPES}

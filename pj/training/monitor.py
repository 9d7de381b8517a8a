"""Show a run's metrics as they come: a line on the terminal, and Weights & Biases if the config asks for it."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from pj.config import Config
from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line

STEP_LINE = (
    "reward {reward:.3f} | loss {loss:+.4f} | kl {kl:.4f} | grad {grad_norm:.2f} | gap {engine_gap:.0e} | "
    "tokens {response_tokens:.0f} | {seconds:.1f}s"
)
SKIPPED_LINE = " | skipped {skipped_groups}, reward with them {sampled_reward:.3f}"
PRINTED_OF_VALIDATION = ("reward", "accuracy", "order_consistency", "spearman", "mean_error")


class Monitor:
    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        self.wandb = _start_wandb(config, folder, run_id) if config.wandb_project and ranks.is_main() else None
        self.began: tuple[int, float] | None = None  # the step and the time from which the time left is estimated

    def show_sft_step(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self._send({f"sft/{name}": value for name, value in {"step": step, **metrics}.items()})
        print_sft_step(step, steps, metrics)

    def show_step(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self._send({"step": step, **metrics})
        self.began = self.began or (step - 1, time.monotonic() - metrics["seconds"])
        first_step, first_time = self.began
        seconds_per_step = (time.monotonic() - first_time) / (step - first_step)
        time_left = timedelta(seconds=round(seconds_per_step * (steps - step)))
        line = STEP_LINE + SKIPPED_LINE if "skipped_groups" in metrics else STEP_LINE
        ranks.print0(f"step {step}/{steps} | {line.format(**metrics)} | left {time_left}")

    def show_validation(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self._send({"step": step, **metrics})
        names = [name for name in PRINTED_OF_VALIDATION if f"val/{name}" in metrics]
        figures = ", ".join(f"{name.replace('_', ' ')} {metrics[f'val/{name}']:.3f}" for name in names)
        ranks.print0(f"step {step}/{steps} | val {figures}")

    def close(self) -> None:
        if self.wandb:
            self.wandb.finish()

    def _send(self, metrics: dict[str, float]) -> None:
        if self.wandb:
            self.wandb.log(metrics)


def print_sft_step(step: int, steps: int, metrics: dict[str, float]) -> None:
    if step % max(1, steps // 10) == 0:
        ranks.print0(f"sft {step}/{steps} | loss {metrics['loss']:.4f}")


def _start_wandb(config: Config, folder: Path, run_id: str) -> Any:
    import wandb

    try:
        run = wandb.init(
            project=config.wandb_project,
            name=folder.name,
            id=run_id,
            resume="allow",
            dir=folder,
            config=config.to_json(),
        )
    except wandb.Error as error:
        raise UserError(
            f"wandb did not start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline"
        ) from None
    run.define_metric("*", step_metric="step")  # wandb's own step can't go back on a resume
    run.define_metric("sft/*", step_metric="sft/step")
    return run

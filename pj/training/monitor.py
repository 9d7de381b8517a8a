"""Show a run as it goes: on the terminal, and in Weights & Biases if the config asks for it."""

from collections import deque
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from pj.config import Config
from pj.ranking import places_of
from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line, warn
from pj.samples import Group
from pj.training.metrics import commonest_share

STEP_LINE = (
    "reward {reward:.3f} | loss {loss:+.4f} | kl {kl:.4f} | grad {grad_norm:.2f} | gap {engine_gap:.0e} | "
    "tokens {response_tokens:.0f} | {seconds:.1f}s"
)
SKIPPED_LINE = " | skipped {skipped_groups}, reward with them {sampled_reward:.3f}"
PRINTED_OF_VALIDATION = ("reward", "accuracy", "order_consistency", "spearman", "mean_error")

# The policy has collapsed if so many groups in a row give one ranking so often. Fewer could do that by chance.
WATCHED_GROUPS = 32
COLLAPSED_SHARE = 0.85


class Monitor:
    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        self.wandb = _start_wandb(config, folder, run_id) if config.wandb_project and ranks.is_main() else None
        self.step_seconds: list[float] = []
        self.recent: deque[Group] = deque(maxlen=WATCHED_GROUPS)
        self.has_collapsed = False

    def show_sft_step(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self._send({f"sft/{name}": value for name, value in {"step": step, **metrics}.items()})
        print_sft_step(step, steps, metrics)

    def show_step(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self._send({"step": step, **metrics})
        self.step_seconds.append(metrics["seconds"])
        time_left = timedelta(seconds=round(fmean(self.step_seconds) * (steps - step)))
        line = STEP_LINE + SKIPPED_LINE if "skipped_groups" in metrics else STEP_LINE
        ranks.print0(f"step {step}/{steps} | {line.format(**metrics)} | left {time_left}")

    def show_validation(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self._send({"step": step, **metrics})
        names = [name for name in PRINTED_OF_VALIDATION if f"val/{name}" in metrics]
        figures = ", ".join(f"{name.replace('_', ' ')} {metrics[f'val/{name}']:.3f}" for name in names)
        ranks.print0(f"step {step}/{steps} | val {figures}")

    def watch_for_collapse(self, groups: list[Group]) -> None:
        """A judge that keeps giving one ranking, and is often wrong, goes by the responses' positions."""
        self.recent.extend(group for group in groups if commonest_share([group]))
        share = commonest_share(self.recent)
        is_right = [places_of(s.scores or ()) == group.case.places for group in self.recent for s in group.samples]
        if len(self.recent) == WATCHED_GROUPS and fmean(is_right) < COLLAPSED_SHARE <= share and not self.has_collapsed:
            self.has_collapsed = True
            warn(
                f"the policy has collapsed to one ranking of positions, which {share:.0%} of its recent verdicts "
                "give. Start again with SFT on the labels, and set orders: see docs/troubleshooting.md"
            )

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

"""A run's out_dir: whether this command may go on from what it holds, and making it ready for that."""

import uuid
from pathlib import Path
from typing import Any

from pj import migrate
from pj.config import MAY_CHANGE_ON_RESUME, Config
from pj.images import digest
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.run_folder import RUN_FORMAT, checkpoints_in, read_judge_file, read_run_config
from pj.runtime.storage import atomic_write, write_json
from pj.training import logs
from pj.training.logs import GRPO_LOGS, METRICS, SKIPPED, VERDICTS, is_validated

CHECKPOINTS = "checkpoints"
SFT_CHECKPOINTS = "checkpoints/sft"
SFT_EXPORT = "warmup"
FINAL_EXPORT = "final"
BEST_EXPORT = "best"


def config_begun_with(folder: Path, config: Config, step: int) -> dict[str, Any]:
    """Return the stored config if training has begun, and otherwise nothing. Refuse the folder of another run."""
    has_exports = any((folder / name).exists() for name in (SFT_EXPORT, FINAL_EXPORT, BEST_EXPORT))
    has_logs = any((folder / name).exists() and (folder / name).stat().st_size for name in GRPO_LOGS)
    stored = _stored_config(folder)
    if not (step or has_exports or has_logs or checkpoints_in(folder / SFT_CHECKPOINTS)):
        return {}
    if not stored:
        raise UserError(f"{folder} holds files that this run would overwrite: choose another out_dir")
    before = Config().to_json() | stored  # a key that didn't exist then had its default
    before["reward"] = migrate.reward_name(before["reward"], config.reward)
    if config.sft_labels is None:  # left out, so it keeps the value that the run began with
        config.sft_labels = before["sft_labels"]
    now = {key: value for key, value in config.to_json().items() if key not in MAY_CHANGE_ON_RESUME}
    if changes := [f"{key} was {before[key]!r} and is now {now[key]!r}" for key in now if before[key] != now[key]]:
        raise UserError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. "
            "Undo that to resume it, or choose another out_dir"
        )
    if read_judge_file(folder / FINAL_EXPORT).get("step") and not step:
        raise UserError(f"{folder} holds a finished judge but no checkpoint to resume: choose another out_dir")
    if step and config.sft_steps and not (folder / SFT_EXPORT).exists():
        raise UserError(f"{folder / SFT_EXPORT} is gone, and is the reference model. Restore it, or change out_dir")
    return stored


def shared_run_id(folder: Path) -> str:
    """Return the run's id, and check that every rank sees the folder in which rank 0 writes it."""
    run_id = ranks.all_gather([_stored_config(folder).get("run_id") or uuid.uuid4().hex[:12]])[0]
    if ranks.is_main() and folder.is_dir():
        (folder / ".lock").write_text(run_id)
    ranks.barrier()
    if not ranks.is_main() and run_id not in map(Path.read_text, folder.glob(".lock")):
        raise UserError(f"rank {ranks.rank()} doesn't see rank 0's {folder}: put out_dir on a shared disk")
    return run_id


def require_unchanged(saved: dict[str, str], now: dict[str, str], output: Path) -> None:
    """Refuse to reuse an output if the fingerprint of any of its inputs has changed."""
    for name in saved.keys() & now.keys():
        if saved[name] != now[name]:
            raise UserError(
                f"the {name} have changed since {output} was saved. Restore them, or choose another out_dir"
            )


def store_config(folder: Path, config: Config, texts: dict[Path, bytes], run_id: str, step: int) -> None:
    """Also keep each version of the config's files. Functions are stored only by name, so the copies reveal an edit."""
    stored = {"format": RUN_FORMAT, **config.to_json(), "run_id": run_id, "working_dir": str(Path.cwd())}
    write_json(folder / "config.json", stored)
    for path, text in texts.items():
        copy = folder / "sources" / f"{path.stem}-{digest(text)[:8]}.py"
        if step and not copy.exists() and any(copy.parent.glob(f"{path.stem}-*")):
            warn(f"{path} has changed since step {step} was saved. Any function in it applies as it is now")
        with atomic_write(copy, "wb") as file:
            file.write(text)


def rewind_logs(folder: Path, progress: dict[str, Any]) -> None:
    """Cut the logs back to the checkpoint that has this progress. With none, step 0's validation is done again too."""
    step = progress.get("step", -1)
    for name in GRPO_LOGS:
        logs.truncate(folder / name, step)
    metrics = migrate.metrics_log(logs.read_lines(folder / METRICS), progress)
    logs.rewrite(folder / METRICS, metrics)
    if not any(line["step"] == step and is_validated(line) for line in metrics):
        logs.truncate(folder / VERDICTS, step - 1)  # drop the verdicts of an unfinished validation
    if not progress and not (folder / SFT_EXPORT).exists():  # otherwise the list is still valid, with SFT's rows
        (folder / SKIPPED).unlink(missing_ok=True)


def _stored_config(folder: Path) -> dict[str, Any]:
    return read_run_config(folder) if (folder / "config.json").exists() else {}

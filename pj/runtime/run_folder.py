"""Read what a training run has stored: its config, its checkpoints' progress, and an export's judge.json."""

from pathlib import Path
from typing import Any

from pj import migrate
from pj.runtime.errors import UserError
from pj.runtime.storage import read_stored

RUN_FORMAT = 1
CHECKPOINT_FORMAT = 6
JUDGE_FORMAT = 3
JUDGE_FILE = "judge.json"  # a trained judge's system messages, verdict format and limits


def is_run_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "metrics.jsonl").exists()


def read_run_config(folder: Path) -> dict[str, Any]:
    return migrate.run_config(read_stored(folder / "config.json", RUN_FORMAT))


def run_config_near(folder: Path) -> dict[str, Any]:
    """Return the config of a run folder, or of the run that an export lies in. It is empty for any other folder."""
    runs = filter(is_run_folder, [folder, *folder.absolute().parents[:2]])
    return next(map(read_run_config, runs), {})


def checkpoints_in(folder: Path) -> list[Path]:
    """List a folder's checkpoints, oldest first."""
    return sorted(folder.glob("step-" + "[0-9]" * 8))


def step_of(checkpoint: Path) -> int:
    """Read the step from the name of a checkpoint that `checkpoints_in` has listed."""
    return int(checkpoint.name.removeprefix("step-"))


def read_progress(checkpoint: Path) -> dict[str, Any]:
    progress = migrate.progress(read_stored(checkpoint / "progress.json", CHECKPOINT_FORMAT))
    if checkpoint in checkpoints_in(checkpoint.parent) and progress.get("step") != step_of(checkpoint):
        raise UserError(f"{checkpoint} is damaged: its progress.json has another step. Mend that, or move it away")
    return progress


def latest_progress(checkpoints: Path) -> dict[str, Any]:
    """Read the progress of a folder's latest checkpoint. It is empty if there is none."""
    return next(map(read_progress, reversed(checkpoints_in(checkpoints))), {})


def read_judge_file(*folders: Path) -> dict[str, Any]:
    """Read how a model was trained to judge. A later folder, which is an adapter's, overrides an earlier one."""
    files = [folder / JUDGE_FILE for folder in folders if (folder / JUDGE_FILE).exists()]
    return {key: value for file in files for key, value in migrate.judge(read_stored(file, JUDGE_FORMAT)).items()}

"""pj-train, pj-sample and pj-evaluate. They run the checkout's own scripts, which a wheel holds in pj/shipped/."""

from pathlib import Path

PACKAGE = Path(__file__).parent
HOME = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent


def train() -> None:
    _run(HOME / "train.py")


def sample() -> None:
    _run(HOME / "sample.py")


def evaluate() -> None:
    _run(HOME / "evaluate.py")


def _run(script: Path) -> None:
    """Not by runpy, which would put the script's name in place of the command's in every message."""
    exec(compile(script.read_bytes(), script, "exec"), {"__name__": "__main__"})

"""The pj- commands. They run the checkout's own scripts, which a wheel holds in pj/shipped/."""

import argparse
import sys
from pathlib import Path

from pj.runtime import HOME


def train() -> None:
    _run(HOME / "train.py")


def sample() -> None:
    _run(HOME / "sample.py")


def evaluate() -> None:
    _run(HOME / "evaluate.py")


def data() -> None:
    parser = argparse.ArgumentParser(description="Build triplets for training. Each builder has its own --help.")
    parser.add_argument("builder", choices=["labelled", "ppjd"], help="from labelled images, or with a generator")
    builder = parser.parse_args(sys.argv[1:2]).builder
    sys.argv[:2] = [f"{parser.prog} {builder}"]
    _run(HOME / "data" / f"{builder}.py")


def _run(script: Path) -> None:
    """Not by runpy, which would put the script's name in place of the command's in every message."""
    exec(compile(script.read_bytes(), script, "exec"), {"__name__": "__main__"})

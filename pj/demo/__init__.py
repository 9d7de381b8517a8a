"""A toy task and a toy model, made on the spot, on which the whole method runs in minutes on a CPU."""

from pathlib import Path

from pj.config import Config

DATA = "data/shapes"
RATED = "data/shapes-rated"  # not inside DATA, whose training split it would join
MODEL = "runs/tiny-start"


def prepare(config: Config) -> None:
    from pj.demo import tiny_model  # only now, so that reading a config needs no torch

    tiny_model.prepare(config, Path(DATA), Path(RATED), Path(MODEL))


# So that a dry run still reports any other path that is missing.
prepare.makes = (DATA, RATED, MODEL)  # type: ignore[attr-defined]

"""The paper's ablation in miniature, with a planted shortcut and twins besides. Run it again to resume.

    python tools/ablation.py --out runs/ablation

Each arm is configs/tiny.py with other data and another reward. All start from one model for each seed.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import fmean

from pj.demo import tiny_model
from pj.demo.shapes import Row, Variant, write_shapes
from pj.runtime import devices
from pj.runtime.errors import UserError, exit_on_user_error
from pj.runtime.settings import Count, Natural, flag_of
from pj.runtime.storage import atomic_folder

ROOT = Path(__file__).resolve().parent.parent
SEEING_STEPS = 300
JUDGING_STEPS = 400
VARIANTS = {
    "perturbed": Variant(hard=True),
    "shortcut": Variant(hard=True, shortcut=True),
    "twins": Variant(hard=True, shortcut=True, twins=True),
}
ARMS = {  # each with its training data and its reward
    "ordinary-pairs": ("perturbed/ordinary.jsonl", "pair"),
    "perturbed-pairs": ("perturbed/train.jsonl", "pair"),
    "perturbed-ranking": ("perturbed/train.jsonl", "ranking"),
    "shortcut": ("shortcut/train.jsonl", "ranking"),
    "shortcut-twins": ("twins/train.jsonl", "ranking"),
}
TESTS = ("perturbed", "shortcut")  # unseen scenes, with the flourish at random and with it on r_c


def prepare(folder: Path, seed: int) -> None:
    with devices.process_group():
        for name, variant in VARIANTS.items():
            if not (folder / name).exists():
                with atomic_folder(folder / name) as partial:
                    write_shapes(partial, seed, variant)
                    # An ordinary rejected answer is wrong all through. Every arm is tested on r_c against r_p alone.
                    derive(partial / "train.jsonl", partial / "ordinary.jsonl", lambda row: pair_of(row, 2))
                    derive(partial / "validation.jsonl", partial / "pairs.jsonl", lambda row: pair_of(row, 1))
        if not (folder / "start").exists():
            tiny_model.make_starting_model(folder / "perturbed", folder / "start", seed, SEEING_STEPS, JUDGING_STEPS)


def derive(source: Path, target: Path, change: Callable[[Row], Row]) -> None:
    target.write_text("".join(json.dumps(change(json.loads(line))) + "\n" for line in source.read_text().splitlines()))


def pair_of(row: Row, place: int) -> Row:
    """r_c, and the response in that place."""
    return row | {"responses": [row["responses"]["ABC".index(row["ranking"][i])] for i in (0, place)], "ranking": "AB"}


def train(folder: Path, seed: int, arm: str, steps: int) -> None:
    data, reward = ARMS[arm]
    places = {"model": folder / "start", "train_data": folder / data, "out_dir": folder / "arms" / arm}
    settings = {"reward": reward, "seed": seed, "max_steps": steps, "save_every": steps, "val_data": None}
    flags = [f"--{key}={value}" for key, value in (places | settings).items()]
    run(folder / f"{arm}.log", ROOT / "train.py", ROOT / "configs/tiny.py", *flags)


def evaluate(folder: Path, test: str) -> dict[str, dict[str, float]]:
    """Each judge's figures, by the name of its arm."""
    judges = [folder / "start", *(folder / "arms" / arm for arm in ARMS)]
    out = folder / "results" / test
    flags = ["--bench", "perception", "--data", folder / test / "pairs.jsonl", "--out", out]
    run(folder / f"{test}-test.log", ROOT / "evaluate.py", "--ckpt", *judges, *flags)
    results = json.loads((out / "results.json").read_text())
    return {Path(judge).name: own["metrics"] for judge, own in results["judges"].items()}


def run(log: Path, *command: object) -> None:
    with log.open("a") as file:
        if subprocess.run([sys.executable, *map(str, command)], stdout=file, stderr=file).returncode:
            raise UserError(f"{command[0]} failed: see {log}")
    print(f"finished {log.with_suffix('')}", flush=True)


def table(figures: dict[tuple[int, str], dict[str, dict[str, float]]], seeds: list[int]) -> str:
    """In Markdown: the mean, and then each seed's."""
    columns = list(product(TESTS, ["accuracy", "blind_accuracy"]))
    rows = [["arm", *(f"{metric} on {test}" for test, metric in columns)], ["---"] * (1 + len(columns))]
    for arm in ["start", *ARMS]:
        cells = [[figures[seed, test][arm][f"perception/{metric}"] for seed in seeds] for test, metric in columns]
        rows.append([arm, *(f"{fmean(cell):.2f} ({', '.join(f'{value:.2f}' for value in cell)})" for cell in cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--seeds", type=flag_of(Natural), nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=flag_of(Count), default=80, help="of GRPO, in each arm")
    parser.add_argument("--jobs", type=flag_of(Count), default=2, help="runs at a time, on one thread each")
    arguments = parser.parse_args()
    folders = {seed: arguments.out / f"seed-{seed}" for seed in arguments.seeds}
    tests = list(product(folders, TESTS))
    os.environ["OMP_NUM_THREADS"] = "1"
    with exit_on_user_error(), multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        pool.starmap(prepare, [(folder, seed) for seed, folder in folders.items()], 1)
        pool.starmap(train, [(folders[seed], seed, arm, arguments.steps) for seed, arm in product(folders, ARMS)], 1)
        figures = pool.starmap(evaluate, [(folders[seed], test) for seed, test in tests], 1)
    print(table(dict(zip(tests, figures, strict=True)), list(folders)))


if __name__ == "__main__":
    main()

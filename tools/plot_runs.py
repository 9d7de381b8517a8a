"""Plot runs' validation accuracy and training reward: python tools/plot_runs.py runs/tiny --out curve.png"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {"val/accuracy": "validation accuracy", "reward": "mean reward of the samples"}


def curve(run: Path, metric: str) -> dict[int, float]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    # Where groups are skipped, `reward` is that of the trained ones alone.
    return {line["step"]: line.get(f"sampled_{metric}", line[metric]) for line in lines if metric in line}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (metric, label) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for run in arguments.runs:
            points = curve(run, metric)
            seed = json.loads((run / "config.json").read_text())["seed"]
            axes.plot(list(points), list(points.values()), linewidth=1.3, label=f"{run.name}, seed {seed}")
        axes.set(xlabel="GRPO step", ylabel=label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=axes.lines, frameon=False, loc="outside right center")
    figure.savefig(arguments.out, dpi=130)


if __name__ == "__main__":
    main()

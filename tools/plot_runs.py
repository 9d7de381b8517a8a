"""Plot runs' validation accuracy and training reward: python tools/plot_runs.py runs/tiny --out curve.png

Runs whose folders have one name are seeds of one experiment. Several experiments get a column each.
"""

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
    names = list(dict.fromkeys(run.name for run in arguments.runs))
    if len(names) == 1:
        grid = (figure := Figure(figsize=(9, 3.2), layout="constrained")).subplots(1, 2, squeeze=False).T
    else:
        grid = (figure := Figure(figsize=(9, 4.4), layout="constrained")).subplots(2, len(names), sharey="row")
    for row, (metric, label) in zip(grid, PANELS.items(), strict=True):
        for run in arguments.runs:
            points = curve(run, metric)
            seed = json.loads((run / "config.json").read_text())["seed"]
            axes = row[names.index(run.name)]
            axes.plot(list(points), list(points.values()), linewidth=1.3, label=f"seed {seed}")
            axes.set_title(run.name, fontsize=10)
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel(label)
    figure.supxlabel("GRPO step", fontsize=10)
    figure.legend(handles=grid[0][0].lines, frameon=False, loc="outside right center")
    figure.savefig(arguments.out, dpi=130)


if __name__ == "__main__":
    main()

"""Plot runs' validation accuracy and training reward: python tools/plot_runs.py runs/tiny --out curve.png

Runs whose folders have one name are seeds of one experiment, and share a colour if there are other experiments.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {"val/accuracy": "Validation: best response scored above the second", "reward": "Training: mean reward"}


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
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for run in arguments.runs:
            points, seed = curve(run, metric), json.loads((run / "config.json").read_text())["seed"]
            label, colour = (run.name, f"C{names.index(run.name)}") if len(names) > 1 else (f"seed {seed}", None)
            axes.plot(list(points), list(points.values()), linewidth=1.3, alpha=0.8, label=label, color=colour)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("GRPO step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    by_label = {line.get_label(): line for line in figure.axes[0].lines}
    figure.axes[0].legend(handles=list(by_label.values()), frameon=False, loc="lower right")
    figure.savefig(arguments.out, dpi=130)


if __name__ == "__main__":
    main()

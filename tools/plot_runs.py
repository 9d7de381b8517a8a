"""Plot runs' validation accuracy and training reward: python tools/plot_runs.py runs/tiny --out curve.png"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {"val/accuracy": "Validation: best response scored above the second", "reward": "Training: mean reward"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for run in arguments.runs:
            lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            points = [(line["step"], line[metric]) for line in lines if metric in line]
            seed = json.loads((run / "config.json").read_text())["seed"]
            axes.plot(*zip(*points, strict=True), linewidth=1.3, label=f"seed {seed}")
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("GRPO step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(arguments.out, dpi=130)


if __name__ == "__main__":
    main()

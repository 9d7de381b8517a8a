"""Count the lines of whole files, comments included: python -m tools.count_lines

Given train.py's arguments, as in `tiny --max_steps=2`, it also runs them, and counts the files that a step enters.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

ROOT = Path(__file__).parent.parent
ALGORITHM = [
    *("train.py", "pj/rollout.py", "pj/reward.py", "pj/grpo.py"),
    *("pj/packing.py", "pj/policy.py", "pj/fsdp.py", "pj/engines/vllm_engine.py"),
]
PRODUCT = ["train.py", "sample.py", "evaluate.py", "configs/*.py", "data/*.py", "pj/**/*.py"]


def line_counts(patterns: Iterable[str]) -> dict[str, int]:
    paths = (path for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return {str(path.relative_to(ROOT)): len(path.read_text().splitlines()) for path in paths}


def files_entered(arguments: list[str]) -> set[Path]:
    """From a step's start to its record. Validation and saving are left out."""
    import train
    from pj.config import from_command_line
    from pj.runtime.devices import start_timing
    from pj.training.run import Run

    files, in_step = set(), False

    def note(frame: FrameType, event: str, _: Any) -> None:
        nonlocal in_step
        in_step = (in_step or frame.f_code is start_timing.__code__) and frame.f_code is not Run.end_step.__code__
        if in_step and event == "call":
            files.add(Path(frame.f_code.co_filename))

    with tempfile.TemporaryDirectory() as folder:
        sys.setprofile(note)
        train.main(*from_command_line([*arguments, f"--out_dir={folder}"]))
        sys.setprofile(None)
    return files


def main() -> None:
    product, by_folder = line_counts(PRODUCT), Counter[str]()
    for name, lines in product.items():
        by_folder[str(Path(name).parent)] += lines
    counts = {"the algorithm": line_counts(ALGORITHM), "in all": dict(by_folder)}
    if sys.argv[1:]:
        entered = files_entered(sys.argv[1:])
        counts["a step"] = {name: lines for name, lines in product.items() if ROOT / name in entered}
    for label, parts in counts.items():
        print(f"{label}:", sum(parts.values()), parts)


if __name__ == "__main__":
    main()

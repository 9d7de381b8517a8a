"""Count the lines that a training step runs, and the product's: python -m tools.count_lines tiny --max_steps=2

The arguments are train.py's, apart from out_dir. A function counts whole if a step enters it, comments and all.
"""

import ast
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import train
from pj import clock
from pj.config import from_command_line
from pj.run import Run

ROOT = Path(train.__file__).parent
PARTS = {
    "judging": ["sample.py", "pj/judge.py", "pj/arguments.py", "pj/inference/*.py"],
    "evaluation": ["evaluate.py", "pj/answers.py", "pj/pages.py", "pj/evals/*.py"],
    "data builder": ["data/ppjd.py", "data/labelled.py", "pj/ppjd/*.py"],
    "demo": ["data/*.py", "pj/demo/*.py"],
    "training": ["train.py", "configs/*.py", "pj/*.py", "pj/engines/*.py"],  # each file goes to its first part
}


def functions_entered(arguments: list[str]) -> set[tuple[Path, int]]:
    """Between a step's start and its record, by file and first line."""
    codes, in_step = {train.train.__code__}, False

    def note(frame: FrameType, event: str, _: Any) -> None:
        nonlocal in_step
        code = frame.f_code
        in_step = (in_step or code is clock.start.__code__) and code is not Run.close_step.__code__
        if in_step and event == "call":
            codes.add(code)

    with tempfile.TemporaryDirectory() as folder:
        sys.setprofile(note)
        train.main(*from_command_line([*arguments, f"--out_dir={folder}"]))
        sys.setprofile(None)
    return {(Path(code.co_filename), code.co_firstlineno) for code in codes}


def lines_of(path: Path, first_lines: Iterable[int]) -> int:
    lines: set[int] = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first in first_lines:
                lines.update(range(first, (node.end_lineno or first) + 1))
    return len(lines)


def main() -> None:
    part_of = {path: part for part in reversed(PARTS) for pattern in PARTS[part] for path in ROOT.glob(pattern)}
    entered, sizes = functions_entered(sys.argv[1:]), Counter[str]()
    on_the_path = {path: lines_of(path, [line for file, line in entered if file == path]) for path in part_of}
    for path, part in part_of.items():
        sizes[part] += len(path.read_text().splitlines())
    print("a step:", sum(on_the_path.values()), {path.name: lines for path, lines in on_the_path.items() if lines})
    print("in all:", sizes.total(), dict(sizes))


if __name__ == "__main__":
    main()

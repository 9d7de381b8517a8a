"""Print the size of the core and of the rest, comments included: python -m tools.count_lines"""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
CORE = [ROOT / "train.py", *sorted(set(ROOT.glob("pj/*.py")) - {ROOT / "pj/config.py"})]
PRODUCT = ["train.py", "sample.py", "evaluate.py", "configs/*.py", "data/*.py", "pj/**/*.py"]


def size(path: Path) -> Counter[str]:
    text = path.read_text()
    return Counter(lines=len(text.splitlines()), characters=len(text))


def main() -> None:
    product = [path for pattern in PRODUCT for path in ROOT.glob(pattern)]
    parts = {str(path.relative_to(ROOT)): [path] for path in CORE}
    parts["the core"] = CORE
    parts["the product"] = product
    parts["with bench.py and tools/"] = [*product, ROOT / "bench.py", *ROOT.glob("tools/**/*.py")]
    for name, paths in parts.items():
        total = sum(map(size, paths), Counter())
        print(f"{name:<26} {total['lines']:>7,} lines {total['characters']:>8,} characters")


if __name__ == "__main__":
    main()

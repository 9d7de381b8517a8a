"""Write the table of keys in docs/config.md from the descriptions in pj/config.py."""

from pathlib import Path

from pj.config import DESCRIPTIONS, MAY_CHANGE_ON_RESUME, Config

PAGE = Path(__file__).parent.parent / "docs/config.md"
HEADER = "| key | default | meaning |\n"


def table() -> str:
    rows = [HEADER, "| --- | --- | --- |\n"]
    for key, default in Config().to_json().items():
        shown = "the paper's" if default == key else f"`{default}`"  # a function, which is named after its key
        rows.append(f"| `{key}`{' ✓' if key in MAY_CHANGE_ON_RESUME else ''} | {shown} | {DESCRIPTIONS[key]} |\n")
    return "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADER)[0] + table(), "utf-8")

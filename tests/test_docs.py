"""The manual's links must lead somewhere, and to the functions that they name."""

import re

import pytest
from support import ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_resolves(page):
    for label, name, anchor in re.findall(r"\[([^\]]*)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), label
        if target.suffix == ".py" and label.startswith("`") and not label.endswith(".py`"):
            for part in label.strip("`").split("."):
                assert re.search(rf"\b(def|class) {part}\b", target.read_text()), label


def test_the_tour_places_every_file_of_the_core_and_every_folder():
    page = (ROOT / "docs/method.md").read_text()
    assert all(f"](../{path.relative_to(ROOT)})" in page for path in ROOT.glob("pj/[a-z]*.py"))
    assert all(f"`pj/{path.parent.name}/`" in page for path in ROOT.glob("pj/*/__init__.py"))


def test_the_readmes_code_is_the_sources():
    def statements(code):
        return "\n".join(filter(None, (line.partition("#")[0].strip() for line in code.splitlines())))

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    for block, file in zip(blocks, ["train.py", "pj/reward.py"], strict=True):
        assert statements(block) in statements((ROOT / file).read_text()) and block.count("\n") > 4


def test_the_pages_that_the_code_names_exist():
    files = [
        *ROOT.glob("*.py"),
        *(path for folder in ("pj", "configs", "data") for path in ROOT.glob(f"{folder}/**/*.py")),
    ]
    named = {name for path in files for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert named and all((ROOT / name).exists() for name in named)

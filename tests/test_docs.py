"""The manual's links must lead somewhere, and to the functions that they name."""

import re

import pytest
from support import ROOT

from tools.count_lines import CORE, size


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


def test_the_tour_places_every_module():
    page = (ROOT / "docs/method.md").read_text()
    rows = dict(re.findall(r"^\| \[?`pj/(\w*)/?`[^|]*\|(.*)", page, re.MULTILINE))  # of its table of folders
    modules = {str(path.relative_to(ROOT)): path for path in ROOT.glob("pj/**/[a-z]*.py")}
    assert len(modules) > len(CORE)
    for name, path in modules.items():
        *folders, file = path.relative_to(ROOT / "pj").parts
        entry = f"`{folders[1]}/`" if len(folders) > 1 else f"`{file}`"  # a folder within a folder is listed as one
        assert f"](../{name})" in page if path in CORE else entry in rows[folders[0] if folders else ""], name


def test_the_core_stays_small():
    assert sum(size(path)["characters"] for path in CORE) <= 65_000

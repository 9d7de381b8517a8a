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


def test_the_guided_reading_places_every_module():
    page = (ROOT / "docs/method.md").read_text()
    assert [path.name for path in ROOT.glob("pj/[a-z]*.py") if not re.search(rf"[`/]{path.name}", page)] == []

"""Every relative link in the manual leads somewhere, and the README leads to every page."""

import re

import pytest

from manual import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/README.md")])


def prose(file):
    return re.sub(r"^```.*?^```", "", file.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(file):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(file):
    for target in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(file)):
        path, _, anchor = target.partition("#")
        yield target, (file.parent / path).resolve() if path else file, anchor


@pytest.mark.parametrize("file", PAGES, ids=lambda file: str(file.relative_to(ROOT)))
def test_links_resolve(file):
    assert not [text for text, to, anchor in links(file) if not to.exists() or (anchor and anchor not in anchors(to))]


def test_the_readme_leads_to_every_page():
    assert {to for _, to, _ in links(ROOT / "README.md")} >= set(ROOT.resolve().glob("docs/*.md"))

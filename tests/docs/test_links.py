"""What the manual points at exists."""

import re

import pytest
from pages import PAGES, ROOT, code_spans, prose

by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(page)))


def anchors(page):
    """As GitHub makes them."""
    found = []
    for heading in re.findall(r"(?m)^#+ (.*)", prose(page)):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        names = (anchor, *(f"{anchor}-{number}" for number in range(1, 10)))
        found.append(next(name for name in names if name not in found))
    return found


@by_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@by_page
def test_paths_in_the_prose_exist(page):
    pattern = r"(src|include|python|tests|tools|examples|benchmarks|docs|cmake)/[\w./-]*"
    paths = [span for span in code_spans(page) if re.fullmatch(pattern, span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))

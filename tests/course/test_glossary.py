"""The late chapters link each of the field's words to the glossary, where they first use it."""

import re

import pytest
from markdown.extensions.toc import slugify

from course import WALKTHROUGHS, chapters

GLOSSARY = (WALKTHROUGHS / "manual/glossary.md").read_text(encoding="utf-8")
# Letters, and words that the chapters mostly use in their everyday sense.
EVERYDAY = {"s", "p", "do", "band", "block", "box", "divide", "dynamic", "grid", "kernel", "mode"}
EVERYDAY |= {"pass", "product", "stage", "static"}
ANCHORS = {
    term.lower(): anchor
    for anchor, terms in re.findall(r'<a id="(.+?)"></a>(.+?) \|', GLOSSARY)
    for term in terms.split(", ")
    if term.lower() not in EVERYDAY
}
_ANY_TERM = "|".join(re.escape(t).replace(r"\ ", r"\s") for t in sorted(ANCHORS, key=len)[::-1])
PIECE = re.compile(
    r"\[(?P<label>[^\]]+)\]\((?P<target>[^)]+)\)"
    rf"|(?<![\w-])(?P<term>{_ANY_TERM})s?(?![\w-])"
    r"|^\#.*|`[^`]*`|\$[^$]*\$",  # headings, code and formulas are passed over
    re.IGNORECASE | re.MULTILINE,
)


def term_of(piece):
    return piece and piece["term"] and " ".join(piece["term"].lower().split())


def used_before_linked(prose):
    linked, early = set(), set()
    for piece in PIECE.finditer(prose):
        if piece["label"] and (term := term_of(PIECE.fullmatch(piece["label"]))):
            if piece["target"] == f"manual/glossary.md#{ANCHORS[term]}":
                linked.add(term)
        elif (term := term_of(piece)) and term not in linked:
            early.add(term)
    return early


def prose_of(path):
    cells = chapters.read(path).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


@pytest.mark.parametrize("label", [str(number) for number in range(10, 22)])
def test_each_term_is_linked_at_its_first_use(label):
    assert used_before_linked(prose_of(chapters.BY_LABEL[label])) == set()


@pytest.mark.parametrize(
    ("prose", "early"),
    [
        ("Two [mbarriers](manual/glossary.md#mbarrier), and an mbarrier.", set()),
        ("An mbarrier, and an [mbarrier](manual/glossary.md#mbarrier).", {"mbarrier"}),
        ("An [mbarrier](manual/glossary.md#swizzle), and an mbarrier.", {"mbarrier"}),
        ("## TMA\nThe `mbarrier_wait` and a proxy\nfence.", {"proxy fence"}),
    ],
)
def test_a_late_or_wrong_link_is_seen(prose, early):
    assert used_before_linked(prose) == early


def test_every_link_to_the_glossary_has_its_anchor():
    prose = "\n".join(map(prose_of, chapters.BY_LABEL.values()))
    wanted = set(re.findall(r"glossary\.md#([^)]+)\)", prose))
    headings = (slugify(title, "-") for title in re.findall(r"\n## (.+)", GLOSSARY))
    assert wanted
    assert wanted <= {*headings, *re.findall(r'<a id="(.+?)">', GLOSSARY)}

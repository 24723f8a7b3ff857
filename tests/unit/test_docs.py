"""The docs' tables and links."""

import re

from tests.support.install import ROOT
from triton_omni.settings import Settings

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_every_setting_is_documented():
    docs = (ROOT / "docs/commands.md").read_text()
    flags = [f"`--{name.replace('_', '-')}`" for name in Settings.model_fields]
    assert [flag for flag in flags if flag not in docs] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_in_the_docs_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / (target or page.name)
            assert linked.exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in anchors(linked), f"{page.name} links to {target}#{anchor}"


def test_every_test_that_the_page_names_exists_and_every_rules_test_is_named():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    defined = set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))
    assert named - defined == set()
    assert {name for name in defined if name.startswith("test_rule_")} - named == set()


def test_every_file_that_the_docs_name_exists():
    for page in PAGES:
        for path in re.findall(r"[` ]((?:tests|build_scripts|docker)/[\w/.-]*\w)", page.read_text()):
            assert (ROOT / path).exists(), f"{page.name} names {path}"

"""The docs' tables and links."""

import re

from tests.support.install import ROOT
from triton_omni.api.request import Request
from triton_omni.runtime.metrics import Metric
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


def test_every_input_is_documented():
    docs = (ROOT / "docs/api.md").read_text()
    assert [name for name in Request.model_fields if f"`{name}`" not in docs] == []


def test_every_metric_is_documented():
    docs = (ROOT / "docs/operations.md").read_text()
    assert [metric for metric in Metric if f"`{metric.name.lower()}`" not in docs] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Docs")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in table] == []


def test_each_rule_of_the_hand_off_has_a_test():
    rules = re.findall(r"^(\d+)\. ", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE)
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert set(rules) == set(re.findall(r"^def test_rule_(\d+)_", source, re.MULTILINE))


def test_every_file_that_the_docs_name_exists():
    for page in PAGES:
        for path in re.findall(r"[` ]((?:tests|build_scripts|docker|examples)/[\w/.-]*\w)", page.read_text()):
            assert (ROOT / path).exists(), f"{page.name} names {path}"


def test_every_module_that_the_maintainers_pages_name_exists():
    modules = [f"/{path.relative_to(ROOT)}" for path in ROOT.glob("python_backends/**/*.py")]
    for page in "CONTRIBUTING.md", "docs/architecture.md":
        for name in re.findall(r"`(?!tests/)(\w+/[\w/]+\.py)`", (ROOT / page).read_text()):
            assert any(module.endswith(f"/{name}") for module in modules), f"{page} names {name}"

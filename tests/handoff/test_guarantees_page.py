import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parent


def test_every_test_that_the_page_names_exists_and_every_rules_test_is_named():
    named = set(re.findall(r"`(test_\w+)`", (FOLDER.parents[1] / "docs/guarantees.md").read_text()))
    source = "".join(path.read_text() for path in FOLDER.glob("test_*.py"))
    defined = set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))
    assert named - defined == set()
    assert {name for name in defined if name.startswith("test_rule_")} - named == set()

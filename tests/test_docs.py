import re
from pathlib import Path

from nbguard import rules

TESTS = Path(__file__).parent


def test_every_rule_has_a_page_and_a_test():
    tested = "".join(path.read_text() for path in TESTS.glob("*.py"))
    assert [code for code, rule in rules.pages().items() if not rule.page or f'"{code}"' not in tested] == []


def test_a_released_code_never_goes_away():
    assert set((TESTS / "data/released-codes.txt").read_text().split()) == set(rules.pages())


def test_the_page_of_rules_is_current():
    """`make docs` writes it."""
    written = (TESTS.parent / "docs/rules.md").read_text()
    assert re.findall(r"^### (.*)", written, re.M) == list(rules.pages())
    assert all(rule.page in written for rule in rules.pages().values())

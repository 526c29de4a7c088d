"""Write docs/rules.md from the rules' docstrings, and list their codes as released."""

import itertools
import sys
from pathlib import Path

from nbguard import rules

ROOT = Path(__file__).parent.parent

lines = ["# Rules", "", "One entry for each finding code. `make docs` writes this page from the rules' docstrings."]
for _, group in itertools.groupby(rules.pages().values(), key=lambda rule: rule.topic):
    topic = list(group)
    lines += ["", f"## {str(sys.modules[topic[0].function.__module__].__doc__).rstrip('.')}"]
    for rule in topic:
        lines += ["", f"### {rule.code}", "", rule.page]
(ROOT / "docs/rules.md").write_text("\n".join(lines) + "\n", encoding="utf-8")

released = ROOT / "tests/data/released-codes.txt"
released.write_text("\n".join(sorted({*released.read_text().split(), *rules.pages()})) + "\n")

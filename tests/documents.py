import re
from pathlib import Path

from tests.processes import ROOT

RELEASED = "tests/released/format-3/manual"


def examples(page, language="python"):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def versions(*pages):
    """Today's pages, and the programs of format 3's manual wherever they differ from those."""
    found = list(pages)
    for page in pages:
        old = f"{RELEASED}/{Path(page).name}"
        kinds = ("python", "yaml", "sh") if (ROOT / old).exists() else ()
        if any(examples(old, kind) != examples(page, kind) for kind in kinds):
            found.append(old)
    return found


def run_examples(page, skip=None):
    """Run a page's Python in order, and return the names that it defines."""
    names = {"__name__": "manual"}
    for code in examples(page):
        if skip is None or skip not in code:
            exec(code, names)
    return names

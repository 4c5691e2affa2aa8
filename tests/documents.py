import re

from tests.processes import ROOT


def examples(page, language="python"):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_examples(page, skip=None):
    """Run a page's Python in order, and return the names that it defines."""
    names = {"__name__": "manual"}
    for code in examples(page):
        if skip is None or skip not in code:
            exec(code, names)
    return names

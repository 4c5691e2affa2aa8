"""Programs written against a release keep working. Extend signatures.txt; take nothing from it."""

import inspect
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

PACKAGES = ("toolkit", "toolkit.optim", "toolkit.callbacks")
PACKAGES += ("recipes.augment", "recipes.data", "recipes.methods")
# What the manual shows beyond the packages' own lists.
MORE = {
    "toolkit": ["Optimization.configure", "OptimizerMixin.scheduled", "Schedule.__call__"],
    "toolkit.optim": ["LARS.trust_ratios"],
    "recipes.augment": ["Augment.__call__"],
    "recipes.methods": ["Method.loss"],
    "recipes.methods.parts": ["in_float32", "mlp"],
    "recipes.distributed": ["gather"],
    "recipes.export": ["export"],
    "recipes.embed": ["embed"],
}


def describe(module, name):
    value = attrgetter(name)(import_module(module))
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return f"{module}.{name}"
    parameters = inspect.signature(value).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{module}.{name}{inspect.Signature(bare)}"


def signatures():
    names = [(module, name) for module in PACKAGES for name in import_module(module).__all__]
    names += [(module, name) for module, more in MORE.items() for name in more]
    return sorted(describe(*name) for name in names)


def parameters(signature):
    """Each as its text, the default included."""
    return re.split(r", (?=[*a-z_])(?![^(]*\))", signature.partition("(")[2].removesuffix(")"))


def test_public_names_and_signatures():
    now = {line.partition("(")[0]: parameters(line) for line in signatures()}
    released = Path(__file__).with_name("signatures.txt").read_text().splitlines()
    assert now.keys() == {line.partition("(")[0] for line in released}
    for line in released:
        then = parameters(line)
        fixed = [text for text in then if not text.startswith("**")]
        current = now[line.partition("(")[0]]
        added = [text for text in current[len(fixed) :] if text not in then]
        assert current[: len(fixed)] == fixed and set(then) <= set(current), line
        assert all("=" in text or text == "*" for text in added), line

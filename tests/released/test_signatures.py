"""Programs written against a release keep working. Extend signatures.txt; take nothing from it."""

import inspect
import re
from importlib import import_module
from itertools import takewhile
from operator import attrgetter
from pathlib import Path

import pytest

PACKAGES = ("toolkit", "toolkit.optim", "toolkit.callbacks")
PACKAGES += ("recipes.augment", "recipes.data", "recipes.methods")
# What the manual shows beyond the packages' own lists.
MORE = {
    "toolkit": ["Optimization.configure", "OptimizerMixin.scheduled", "Schedule.__call__"],
    "toolkit.optim": [
        "LARS.trust_ratios",
        *("MultiTensorOptimizer", "Traits", "master_weights", "squared_norms", "widened"),
    ],
    "recipes.augment": ["Augment.__call__"],
    "recipes.methods": ["Method.loss"],
    "recipes.methods.parts": ["in_float32", "mlp"],
    "recipes.distributed": ["gather"],
    "recipes.cli": ["main"],
    "recipes.fit": ["fit", "Run", "RecipeCLI"],
    "recipes.encoder": ["Encoder.load", "Inputs", "Classifier"],
    "recipes.evaluate": ["evaluate"],
    "recipes.predict": ["predict"],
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


def keeps_working(released, now):
    """Whether every call that fitted the released signature means the same today."""
    (old_order, old), (new_order, new) = map(by_position_and_all, (released, now))
    added = [text for text in new if text not in old]
    optional = all("=" in text or text.startswith("*") for text in added)
    moved_args = "*args" in old and new_order != old_order
    return new_order[: len(old_order)] == old_order and old <= new and optional and not moved_args


def by_position_and_all(signature):
    texts = [text for text in parameters(signature) if text]
    return list(takewhile(lambda text: text[0] != "*", texts)), set(texts) - {"*"}


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        ("f(a, b=(1, 2), *, c=3, **kwargs)", True),
        ("f(a, b=(1, 2), new=None, *, c=3, **kwargs)", True),
        ("f(a, b=(1, 2), *, new=None, c=3, **kwargs)", True),
        ("f(a, b=(1, 2), c=3, **kwargs)", True),
        ("f(a, *, c=3, **kwargs)", False),
        ("f(a, b=(1, 2), **kwargs)", False),
        ("f(a, b=(1, 2), *, c=3)", False),
        ("f(a, b=(1, 2), *, c=3, new, **kwargs)", False),
        ("f(a, new=None, b=(1, 2), *, c=3, **kwargs)", False),
        ("f(a, *, b=(1, 2), c=3, **kwargs)", False),
        ("f(a, b=(1, 3), *, c=3, **kwargs)", False),
        ("f(renamed, b=(1, 2), *, c=3, **kwargs)", False),
    ],
)
def test_an_optional_argument_may_join_and_nothing_may_go(now, accepted):
    assert keeps_working("f(a, b=(1, 2), *, c=3, **kwargs)", now) == accepted


def test_public_names_and_signatures():
    now = {line.partition("(")[0]: line for line in signatures()}
    text = Path(__file__).with_name("signatures.txt").read_text()
    released = text.replace("num_workers=0", "num_workers=None").splitlines()  # see CHANGELOG.md
    names = [line.partition("(")[0] for line in released]
    assert set(names) == now.keys()
    assert [
        line
        for name, line in zip(names, released, strict=True)
        if not keeps_working(line, now[name])
    ] == []

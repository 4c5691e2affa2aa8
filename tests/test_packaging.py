"""The wheel has every package, which an editable install would not show."""

import tomllib

from tests.processes import ROOT


def test_every_package_is_listed_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    files = [*ROOT.glob("recipes/**/*.py"), *ROOT.glob("toolkit/**/*.py")]
    packages = {".".join(file.parent.relative_to(ROOT).parts) for file in files}
    assert packages - set(settings["tool"]["setuptools"]["packages"]) == set()

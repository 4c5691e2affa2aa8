"""The examples in the README, in docs/ and in examples/ work."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from recipes.fit import RecipeCLI
from tests.documents import examples, run_examples
from tests.images import run, tiny, write_splits
from tests.modules import Record, trainer
from tests.processes import ROOT

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def fit_commands():
    scripts = "".join(script for page in PAGES for script in examples(page, "sh"))
    commands = re.findall(r"(?:layerwise|recipes\.cli) fit (.*)", scripts.replace("\\\n", ""))
    return [shlex.split(command, comments=True) for command in commands]


@pytest.mark.parametrize(
    "page",
    [
        *("optimizers", "migrating", "rules-and-schedules", "several-optimizers", "compatibility"),
        *("callbacks", "data", "images", "python", "errors", "large-batches"),
    ],
)
@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_python_examples_pass_their_own_assertions(page):
    assert len(run_examples(f"docs/{page}.md")) > 2


def test_the_mixin_in_the_readme():
    data = TensorDataset(torch.randn(4, 3, 32, 32), torch.arange(4))
    runner = trainer(max_epochs=1, callbacks=[record := Record()])
    runner.fit(run_examples("README.md")["Model"](), DataLoader(data, 2))
    peak = 0.3 * 2 / 256
    assert record.first == pytest.approx([peak / 20, 2 * peak / 20])


def test_a_method_of_ones_own(monkeypatch):
    (code,) = [code for code in examples("docs/recipes.md") if "SimSiam" in code]
    Path("my_file.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())
    cli = run(tiny(write_splits("d"), "--model=my_file.SimSiam", "--model.output_dim=16"))
    assert type(cli.model).__name__ == "SimSiam"
    assert -1 <= cli.trainer.callback_metrics["train/loss"] <= 1


@pytest.mark.parametrize(
    ("page", "config", "groups", "views"),
    [("rules-and-schedules", "quickstart", 4, 2), ("images", "cifar10/dino_resnet18", 3, 6)],
)
@pytest.mark.slow
def test_yaml_examples(page, config, groups, views):
    (text,) = examples(f"docs/{page}.md", "yaml")
    Path("more.yaml").write_text(text)
    more = ["--config=more.yaml", "--trainer.max_steps=1", "--trainer.logger=false"]
    cli = run(tiny(write_splits("d"), *more, "--model.backbone=resnet_mini", config=config))
    assert len(cli.trainer.optimizers[0].param_groups) == groups
    assert len(cli.datamodule.views) == views


@pytest.mark.parametrize("arguments", fit_commands(), ids=" ".join)
def test_commands_parse(arguments, capsys):
    shutil.copytree(ROOT / "tests/released/0.1.0", "runs/RUN")
    with pytest.raises(SystemExit) as stop:
        RecipeCLI([*arguments, "--print_config"])
    assert stop.value.code == 0 and "optimization:" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert [name for name in targets if not (ROOT / page).parent.joinpath(name).exists()] == []


def test_the_example_module_learns():
    names = runpy.run_path(str(ROOT / "examples/lightning_module.py"), run_name="__main__")
    assert names["trainer"].callback_metrics["val/top1"] > 0.8


def test_the_example_loop_learns():
    assert runpy.run_path(str(ROOT / "examples/plain_loop.py"))["loss"] < 0.01

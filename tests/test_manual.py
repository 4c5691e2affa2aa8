"""The examples in the README, in docs/, in examples/ and in the released manual work."""

import csv
import re
import runpy
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path
from statistics import mean

import pytest
import timm
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

from recipes.cli import main
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.fit import fit
from recipes.run.metrics import read_metrics
from tests.documents import examples, run_examples, versions
from tests.images import COLOURS, run, runner_for, tiny, write_classes, write_clothes, write_splits
from tests.modules import Record, trainer
from tests.processes import ROOT

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def fit_commands():
    pages = [*PAGES, *ROOT.glob("tests/released/*/manual/*.md")]
    scripts = "".join(script for page in pages for script in examples(page, "sh"))
    commands = re.findall(r"(?:layerwise|recipes\.cli) fit (.*)", scripts.replace("\\\n", ""))
    return [shlex.split(command, comments=True) for command in sorted(set(commands))]


WITH_PYTHON = ["optimizers", "migrating", "rules-and-schedules", "several-optimizers", "models"]
WITH_PYTHON += ["compatibility", "callbacks", "data", "images", "python", "errors", "scaling"]
WITH_PYTHON += [
    "large-batches",
    "language-models",
    "own-data",
    "same-run",
    "blow-ups",
    "evaluating",
]


@pytest.mark.parametrize("page", versions(*(f"docs/{name}.md" for name in WITH_PYTHON)))
@pytest.mark.usefixtures("no_report", "hub")
@pytest.mark.slow
def test_python_examples_pass_their_own_assertions(page):
    assert len(run_examples(page)) > 2


def follow(page):
    """Run a page's commands and Python in order, with each training cut to two steps."""
    text, names = (ROOT / page).read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, names)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            assert program == "layerwise"
            main(words + ["--trainer.max_steps=2", "--data.num_workers=0"] * (words[0] == "fit"))
    return names


def predicted():
    with Path("predictions.csv").open(newline="") as file:
        return {row["path"]: row["class"] for row in csv.DictReader(file)}


@pytest.mark.usefixtures("no_report", "hub")
@pytest.mark.slow
@pytest.mark.parametrize("page", versions("docs/tutorial.md"))
def test_the_tutorial(page):
    names = follow(page)
    assert Path("report/index.html").exists()
    assert len(predicted()) == 20 and set(predicted().values()) <= set(names["KINDS"])
    Path("predictions.csv").unlink()
    main(["predict", "runs/tuned/last.ckpt", "new", "predictions.csv"])
    assert predicted()["new/2000.png"] == sorted(names["KINDS"])[names["best"]]


@pytest.mark.usefixtures("no_report", "hub")
@pytest.mark.slow
@pytest.mark.parametrize("page", versions("README.md"))
def test_the_folder_route_in_the_readme(page):
    write_classes("photos", 8)
    write_classes("new", 1, first_seed=50)
    follow(page)
    assert predicted() == {f"new/{name}/0.png": name for name in COLOURS}
    assert timm.create_model("local-dir:model", pretrained=True).num_classes == 3


def test_the_reference_is_up_to_date_and_whole():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["reference"](), "run `make reference`"
    members = [pair for _, found in maker["public"]() for pair in found.items()]
    assert [name for name, value in members if not value.__doc__] == []


@pytest.mark.parametrize("page", versions("README.md"))
def test_the_mixin_in_the_readme(page):
    def stop(runner, _):
        runner.should_stop = True

    data = TensorDataset(torch.randn(4, 3, 32, 32), torch.arange(4))
    runner = trainer(max_epochs=100, callbacks=[record := Record()])
    runner.callbacks.append(LambdaCallback(on_train_epoch_end=stop))
    runner.fit(run_examples(page)["Model"](), DataLoader(data, 2))
    peak = 0.3 * 2 / 256
    assert record.first == pytest.approx([peak / 20, 2 * peak / 20])


@pytest.mark.filterwarnings("error:the warm-up")
@pytest.mark.parametrize("limit", [{"max_epochs": 5}, {"max_steps": 3}])
def test_the_readmes_warmup_fits_a_short_run(limit):
    model, data = run_examples("README.md")["Model"](), [(torch.ones(3, 32, 32), 0)] * 2
    trainer(**limit, callbacks=[record := Record()]).fit(model, DataLoader(data, 2))
    assert max(record.first) == pytest.approx(0.3 * 2 / 256)


@pytest.mark.parametrize("page", versions("docs/recipes.md"))
def test_a_method_of_ones_own(page, monkeypatch):
    code = "".join(code for code in examples(page) if "from recipes.methods import" in code)
    Path("my_file.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "my_file", raising=False)
    cli = run(tiny(write_splits("d"), "--model=my_file.SimSiam", "--model.output_dim=16"))
    assert type(cli.model).__name__ == "SimSiam"
    assert -1 <= cli.trainer.callback_metrics["train/loss"] <= 1
    if "MeanTeacher" in code:
        model = run(tiny("d", "--model=my_file.MeanTeacher")).model
        assert not torch.equal(model.teacher[0].conv1.weight, model.backbone.conv1.weight)


@pytest.mark.parametrize(
    ("page", "config", "groups", "views"),
    [
        *((page, "quickstart", 4, 2) for page in versions("docs/rules-and-schedules.md")),
        *((page, "cifar10/dino_resnet18", 3, 6) for page in versions("docs/images.md")),
    ],
)
@pytest.mark.slow
def test_yaml_examples(page, config, groups, views):
    (text,) = examples(page, "yaml")
    Path("more.yaml").write_text(text)
    more = ["--config=more.yaml", "--trainer.max_steps=1", "--trainer.logger=false"]
    cli = run(tiny(write_splits("d"), *more, "--model.backbone=resnet_mini", config=config))
    assert len(cli.trainer.optimizers[0].param_groups) == groups
    assert len(cli.datamodule.images.plan.views) == views


@pytest.mark.parametrize("arguments", fit_commands(), ids=" ".join)
def test_commands_parse(arguments, capsys):
    shutil.copytree(ROOT / "tests/released/0.1.0", "runs/RUN")
    with pytest.raises(SystemExit) as stop:
        runner_for([*arguments, "--print_config"])
    assert stop.value.code == 0 and "optimization:" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_example_module_learns():
    names = runpy.run_path(str(ROOT / "examples/lightning_module.py"), run_name="__main__")
    assert names["trainer"].callback_metrics["val/top1"] > 0.8


def test_the_example_loop_learns():
    assert runpy.run_path(str(ROOT / "examples/plain_loop.py"))["loss"] < 0.01


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_the_example_patch_network_learns_as_a_class_path_and_as_a_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example, small = import_module("patch_network"), {"filters": 32, "mixed": 16, "wide": 256}
    write_clothes("d/train", 640)
    write_clothes("d/val", 200, first=640)
    data = {"root": "d", "global_batch_size": 32}
    torch.manual_seed(0)
    module = example.PatchNetwork(**small)
    named, given = (
        fit(example.CONFIG, model=model, data=data, trainer={"log_every_n_steps": 1})
        for model in ({"backbone_args": small}, {"backbone": module})
    )
    for done in (named, given):
        _, losses = read_metrics([(done.folder, None)])["train/loss"]
        assert mean(losses[-5:]) < 0.6 * mean(losses[:5]) and done.metrics["val/knn_top1"] > 0.6
    assert module.codes.bias.any() and not torch.equal(module.white, torch.eye(64))
    for model, done in ((named.checkpoint, named), (module, given)):
        scores = evaluate(model, "d", image_size=32, eval_crop=1)
        assert scores["knn_top1"] == pytest.approx(done.metrics["val/knn_top1"], abs=0.03)
    longer = fit(ckpt_path=named.checkpoint, trainer={"max_steps": 41, "max_epochs": 3})
    before, after = (Encoder.load(one.checkpoint).model for one in (named, longer))
    assert torch.equal(before.codes.filters, after.codes.filters)
    assert not torch.equal(before.wide.weight, after.wide.weight)


@pytest.mark.slow
def test_the_example_language_model_learns_and_more_with_muon():
    names = runpy.run_path(str(ROOT / "examples/language_model.py"))
    muon, adamw = (names["train"](names["OPTIMIZERS"][name], 90_000) for name in ("muon", "adamw"))
    assert muon < adamw < 3  # from ln 256 = 5.5

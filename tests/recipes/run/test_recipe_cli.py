"""RecipeCLI does what Lightning's manual shows, with a stock LightningCLI as the oracle."""

import sys
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.cli import LightningCLI

from recipes.augment import Augment
from recipes.cli import RecipeCLI, main
from recipes.data import ImageData
from recipes.evaluate import evaluate
from recipes.fit import fit
from recipes.methods import Method, Supervised
from recipes.support.catalogue import find_config, packaged
from tests.images import runner_for, tiny, write_parts
from tests.modules import trainer
from tests.optimizer_cases import assert_same
from tests.pipelines import Pipeline
from toolkit import Refusal

pytestmark = pytest.mark.usefixtures("no_report")
QUICKSTART = str(find_config("quickstart"))
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]


@pytest.fixture(autouse=True)
def _no_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])


def stock(words, **settings):
    settings |= {"subclass_mode_model": True, "auto_configure_optimizers": False}
    return LightningCLI(Method, ImageData, seed_everything_default=0, args=words, **settings)


def printed(capsys, call, words, flags=""):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        call([*words, f"--print_config={flags}"])
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize("name", sorted(packaged().keys() - {"adapt", "finetune"}))
def test_a_stock_cli_reads_each_packaged_config_as_ours_does(name, capsys):
    theirs = printed(capsys, stock, ["fit", f"--config={find_config(name)}"])
    ours = printed(capsys, main, ["fit", f"--config={name}"])
    assert theirs["model"]["init_args"].pop("image_size") == theirs["data"]["image_size"]
    assert theirs["model"] == ours["model"]
    assert theirs["data"] == ours["data"] | {"shrink_batch": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("cifar10/simclr_resnet18", ["--model.backbone=resnet_mini"]),
        ("cifar10/mocov3_vit", ["--model.backbone=vit_mini"]),
    ],
)
def test_and_trains_it_to_the_same_weights(name, more, images):
    words = [f"--config={find_config(name)}", f"--data.root={images}", *QUIET, *more]
    words += ["--data.global_batch_size=8", "--model.hidden_dim=16", "--trainer.max_steps=5"]
    theirs = stock(["fit", *words]).model.state_dict()
    assert_same(torch.load(fit(words).checkpoint)["state_dict"].values(), theirs.values())


FEATURES = {
    "a file for a section": ["--trainer", "trainer.yaml"],
    "files within a config": ["--config", "nested/all.yaml"],
    "a config as text": ["--config", "{trainer: {max_epochs: 3}}"],
    "a config at an address": ["--config", "memory://more.yaml"],
    "callbacks": [
        *("--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=a"),
        *("--trainer.callbacks+=LearningRateMonitor", "--trainer.callbacks.log_momentum=true"),
    ],
    "a logger": ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs"],
    "dict_kwargs": ["--trainer.profiler=PyTorchProfiler", "--trainer.profiler.dict_kwargs.a=1"],
    "init_args": ["--model.init_args.temperature=0.7", "--model.backbone_args.a=1"],
    "another class": ["--model=BYOL", "--model.momentum=[0.5, 0.6]"],
}


@pytest.mark.parametrize("feature", FEATURES)
def test_what_lightnings_manual_shows(feature, capsys):
    Path("nested").mkdir()
    for name in ("trainer.yaml", "nested/inner.yaml"):
        Path(name).write_text(f"max_epochs: {len(name)}")
    Path("nested/all.yaml").write_text("trainer: inner.yaml")
    fsspec.filesystem("memory").write_text("more.yaml", "trainer: {max_epochs: 4}")
    words = ["fit", f"--config={QUICKSTART}", *FEATURES[feature]]
    theirs, ours = (printed(capsys, call, words) for call in (stock, main))
    del theirs["model"]["init_args"]["image_size"]
    assert theirs["model"] == ours["model"] and theirs["data"] == ours["data"] | {
        "shrink_batch": False
    }
    for key in ("max_epochs", "callbacks", "logger", "profiler"):
        assert theirs["trainer"][key] == ours["trainer"][key]


def test_skip_default_prints_a_short_config_of_the_same_run(capsys):
    whole = printed(capsys, main, ["fit", "--config=photos", "--data.views.grey=0"])
    short = printed(capsys, main, ["fit", "--config=photos", "--data.views.grey=0"], "skip_default")
    assert "max_steps" not in short["trainer"] and short["data"]["views"][0]["grey"] == 0
    Path("short.yaml").write_text(yaml.safe_dump(short))
    assert printed(capsys, main, ["fit", "--config=short.yaml"]) == whole


def test_environment_variables_lose_to_the_command_and_win_over_a_stored_run(images, monkeypatch):
    monkeypatch.setenv("PL_FIT__RUN_DIR", "run")
    monkeypatch.setenv("PL_FIT__TRAINER__MAX_STEPS", "1")
    monkeypatch.setenv("PL_FIT__DATA__BATCH_SIZE", "4")
    main(["fit", *tiny(images)])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["batch_size"] == 8
    monkeypatch.setenv("PL_FIT__TRAINER__MAX_STEPS", "2")
    main(["fit"])
    assert torch.load("run/last.ckpt")["global_step"] == 2
    monkeypatch.setenv("PL_FIT__MODEL__TEMPERATURE", "1")  # which jsonargparse would ignore
    with pytest.raises(Refusal, match=r"PL_FIT__MODEL__TEMPERATURE.*as an option"):
        fit(run_dir="run")


def test_a_config_with_a_section_for_each_subcommand(images, capsys):
    section = yaml.safe_load(Path(QUICKSTART).read_text())
    section["data"] |= {"root": str(images), "batch_size": 8}
    section["trainer"] |= {"max_steps": 2, "enable_progress_bar": False}
    both = {"fit": section | {"run_dir": "run"}, "test": {"ckpt_path": "run/last.ckpt"}}
    Path("all.yaml").write_text(yaml.safe_dump(both))
    main(["--config", "all.yaml", "fit"])
    main(["--config=all.yaml", "test"])
    assert "test/probe_top1" in capsys.readouterr().out
    assert RecipeCLI(args={"subcommand": "test", **both}).trainer.callback_metrics


@pytest.mark.parametrize(
    "words",
    [
        ["--run_dir=run"],
        ["--ckpt_path=run/last.ckpt"],
        ["--config=run/config.yaml", "--ckpt_path=run/last.ckpt"],
        ["--run_dir=run", "--ckpt_path=best"],
    ],
    ids=" ".join,
)
def test_validate_and_test_give_the_runs_own_scores_and_write_nothing(words):
    options = "--run_dir=run", "--data.holdout=0.4", "--trainer.max_epochs=3"
    run = fit(tiny(write_parts("d", range(40)), *options))
    best = torch.load("run/best.ckpt")["best"][0]
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    scores = RecipeCLI(args=["validate", *words]).trainer.callback_metrics
    tested = RecipeCLI(args=["test", *words]).trainer.callback_metrics
    if "--ckpt_path=best" in words:
        assert scores["val/knn_top1"] == best
    else:
        assert {k: v.item() for k, v in scores.items()}.items() < run.metrics.items()
    assert tested["test/probe_top1"] == scores["val/probe_top1"]
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_users_main_has_lightnings_hooks(images, monkeypatch, capsys):
    class Mine(RecipeCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--note", default="none")
            parser.add_lightning_class_args(EarlyStopping, "stop")
            parser.set_defaults({"stop.monitor": "train/loss"})

        def before_fit(self):
            calls.append(self.config.fit.note)

        def after_fit(self):
            calls.append(self.trainer.global_step)

    calls = []
    Path("defaults.yaml").write_text("trainer: {max_steps: 2}")
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", *tiny(images), "--note=hello"])
    cli = Mine(parser_kwargs={"fit": {"default_config_files": ["defaults.yaml"]}})
    assert calls == ["hello", 2] and cli.trainer.early_stopping_callback.monitor == "train/loss"
    features = RecipeCLI(args=tiny(images), run=False).predict()
    assert torch.cat(features).shape == (9, cli.model.width)
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--config=quickstart", "--lr=1"])
    with pytest.raises(SystemExit, match="2"):
        Mine()
    assert capsys.readouterr().err.endswith("Did you mean --model.optimization.optimizer.lr?\n")


def test_the_same_command_appends_once_however_often_it_resumes(images, monkeypatch):
    Path("own.py").write_text("from lightning.pytorch import Callback\nclass Own(Callback): ...")
    monkeypatch.syspath_prepend(Path.cwd())
    more = ["--trainer.callbacks+=own.Own", "--data.views+={size: 12}", "--model=LeJEPA"]
    more += ["--model.optimization.rules+={match: 'projector.*', lr_scale: 2}", "--run_dir=run"]
    fit(tiny(images, *more, "--trainer.max_steps=1"))
    first = yaml.safe_load(Path("run/config.yaml").read_text())
    del sys.modules["own"]
    first["trainer"]["max_steps"] = 2
    assert runner_for(tiny(images, *more, "--trainer.max_steps=2")).settings == first


def test_a_list_replaces_one_of_its_own_length():
    rules = ("[{match: a, lr_scale: 2}]", "[{match: b}]")
    words = ["--config=quickstart", *(f"--model.optimization.rules={one}" for one in rules)]
    (rule,) = runner_for(words).model.optimization.rules
    assert (rule.match, rule.lr_scale) == ("b", None)


def test_the_models_image_size_is_the_datas():
    for option in ("--data.image_size=16", "--model.image_size=16"):
        cli = runner_for(["--config=quickstart", "--model.backbone=vit_mini", option])
        assert cli.model.architecture.side == cli.datamodule.options.image_size == 16


@pytest.mark.filterwarnings("ignore:.*will be overridden by")
def test_a_replaced_configure_optimizers_is_an_error_or_records_the_trained_images():
    class OwnOptimizer(Supervised):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    root = write_parts("d", range(60))
    words = ["fit", "--model.backbone=resnet_mini", "--model.image_size=16", *QUIET]
    words += ["--model.optimization.optimizer=torch.optim.SGD", "--optimizer=torch.optim.AdamW"]
    words += [f"--data.root={root}", "--data.image_size=16", "--data.views=[{}]"]
    with pytest.raises(Refusal, match="--optimizer takes its place"):
        LightningCLI(Supervised, ImageData, args=[*words, "--trainer.max_epochs=1"])

    images = ImageData(root, image_size=16, views=[Augment()], num_workers=0)
    with pytest.raises(Refusal, match="layer_decay"):
        trainer(max_epochs=1).fit(OwnOptimizer(None, "resnet_mini", 16, layer_decay=0.5), images)
    (runner := trainer(max_epochs=1)).fit(OwnOptimizer(None, "resnet_mini", 16), images)
    runner.save_checkpoint("own.ckpt")
    assert evaluate("own.ckpt", root)["classifier_images"] == len(images.splits.val) < 20


@pytest.mark.parametrize(
    "option",
    ["run_dir", "ckpt_path", "trainer.default_root_dir", "data.cache_dir", "data.download_dir"],
)
def test_an_address_never_becomes_a_local_folder(option, images):
    with pytest.raises(Refusal, match="not the address s3://bucket/run"):
        fit(tiny(images, f"--{option}=s3://bucket/run"))
    with pytest.raises(SystemExit, match="2"):
        main(["export", QUICKSTART, "s3://bucket/run"])
    assert not Path("s3:").exists()


def test_a_finished_run_returns_the_same_metrics(images):
    first, again = (fit(tiny(images, "--run_dir=run")).metrics for _ in range(2))
    assert first == again and "train/loss" in first


def test_a_main_with_its_own_data_module_continues_its_run():
    words = ["fit", "--config=quickstart", "--run_dir=run", "--data.batch_size=4", *QUIET]
    for steps in (1, 2):
        cli = RecipeCLI(Method, Pipeline, args=[*words, f"--trainer.max_steps={steps}"])
        assert (cli.trainer.global_step, cli.datamodule.batch_size) == (steps, 4)
    with pytest.raises(Refusal, match="give a subcommand"):
        RecipeCLI(args=["--config=quickstart"])

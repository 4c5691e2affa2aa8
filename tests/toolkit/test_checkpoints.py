"""The checkpoint of a user's own module with the mixin is data too."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

from tests.modules import Regressor, loader, trainer
from toolkit import Optimization, Refusal


class Forgetful(Regressor):
    """Its hooks call no super()."""

    def on_save_checkpoint(self, checkpoint):
        pass

    def on_load_checkpoint(self, checkpoint):
        pass


def trained(model):
    (runner := trainer(max_steps=1)).fit(model, loader())
    runner.save_checkpoint("mine.ckpt")
    return torch.load("mine.ckpt", weights_only=True)


def new(kind=Regressor):
    return kind(Optimization(partial(torch.optim.SGD, lr=0.1)))


@pytest.mark.parametrize("kind", [Regressor, Forgetful])
def test_the_format_and_the_checksums_are_checked(kind):
    checkpoint = trained(new(kind))
    assert checkpoint["layerwise_format"] == 4
    torch.save(checkpoint | {"layerwise_format": 99}, "newer.ckpt")
    values = checkpoint["state_dict"]["net.0.weight"].numpy().tobytes()
    Path("zeroed.ckpt").write_bytes(
        Path("mine.ckpt").read_bytes().replace(values, bytes(len(values)))
    )
    for path, cause in [("newer.ckpt", "newer release"), ("zeroed.ckpt", "checksums")]:
        for trusted in (None, False):
            with pytest.raises(Refusal, match=cause):
                kind.load_from_checkpoint(path, weights_only=trusted)
        with pytest.raises(Refusal, match=cause):
            trainer(max_steps=2).fit(new(kind), loader(), ckpt_path=path)


def test_the_hooks_of_a_later_base_class_still_run():
    class Counting(LightningModule):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["count"] = 3

        def on_load_checkpoint(self, checkpoint):
            self.count = checkpoint["count"]

    class Both(Regressor, Counting):
        pass

    trained(new(Both))
    assert Both.load_from_checkpoint("mine.ckpt").count == 3


def test_an_optimization_from_a_lightning_cli_names_only_optimizers(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    words = ["--model.optimization.optimizer=torch.optim.SGD"]
    checkpoint = trained(LightningCLI(Regressor, args=words, run=False).model)
    loaded = Regressor.load_from_checkpoint("mine.ckpt")
    assert isinstance(loaded.optimization.optimizer(loaded.parameters()), torch.optim.SGD)
    checkpoint["hyper_parameters"]["optimization"]["optimizer"] = "this.s"
    torch.save(checkpoint, "theirs.ckpt")
    with pytest.raises(Refusal, match="may not bring in code"):
        Regressor.load_from_checkpoint("theirs.ckpt")
    assert "this" not in sys.modules


@pytest.mark.parametrize("form", ["class", "partial"])
def test_a_plain_optimization_calls_no_module(form):
    checkpoint = trained(new())
    stored = {form: "torch.nn.modules.linear.Identity", "arguments": {}}
    checkpoint["hyper_parameters"]["optimization"]["arguments"]["optimizer"] = stored
    torch.save(checkpoint, "theirs.ckpt")
    with pytest.raises(Refusal, match="could not restore"):
        trained(Regressor.load_from_checkpoint("theirs.ckpt"))


class Configurable(Regressor):
    def __init__(
        self,
        optimization: Optimization,
        layer: torch.nn.Module | None = None,
        activation: Callable = torch.nn.functional.gelu,
        anything=None,
        text: str = "",
    ):
        super().__init__(optimization)
        self.save_hyperparameters()


@pytest.fixture
def with_setting(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    words = ["--model.optimization.optimizer=torch.optim.SGD"]
    checkpoint = trained(LightningCLI(Configurable, args=words, run=False).model)
    Path("stranger.py").write_text("def run(): pass")
    Path("layer.yaml").write_text("class_path: stranger.run")
    monkeypatch.syspath_prepend(Path.cwd())

    def load(**changes):
        checkpoint["hyper_parameters"].update(changes)
        torch.save(checkpoint, "theirs.ckpt")
        try:
            return Configurable.load_from_checkpoint("theirs.ckpt")
        finally:
            assert "stranger" not in sys.modules

    return load


@pytest.mark.parametrize(
    "setting",
    [
        {"layer": {"class_path": "stranger.run"}},
        {"layer": "stranger.run"},
        {"layer": "{class_path: stranger.run}"},
        {"activation": "stranger.run"},
        {"activation": "os.getcwd"},
        {"anything": [{"class_path": "stranger.run"}]},
        {"anything": {"class_path": "tempfile.TemporaryDirectory"}},
    ],
    ids=str,
)
def test_no_other_hyperparameter_brings_in_code(with_setting, setting):
    with pytest.raises(Refusal, match="may not bring in code"):
        with_setting(**setting)


def test_nor_does_a_file_that_it_names(with_setting):
    with pytest.raises(Exception, match=r"layer\.yaml"):
        with_setting(layer="layer.yaml")


def test_layers_functions_and_any_text_still_load(with_setting):
    Path("data").mkdir()
    texts = {"anything": ["/data/images", "data.csv", "google/vit", "v1.2"], "text": "stranger.run"}
    model = with_setting(layer={"class_path": "torch.nn.Tanh"}, **texts)
    assert (
        model.hparams["anything"] == texts["anything"] and model.hparams["text"] == "stranger.run"
    )

"""Fine-tuning callbacks, tuners, Hydra, LightningCLI and pytorch_lightning, beyond the table."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch import nn
from torch.optim import SGD, AdamW

from tests.modules import Record, Regressor, SaveAt, dataset, fit, loader, trainer
from tests.optimizer_cases import assert_same
from tests.toolkit.optimization.by_hand import GAN
from tests.toolkit.optimization.test_compatibility import SWEEP, Model, Thaw, build
from toolkit import Optimization, OptimizerMixin, Rule, WarmupCosine, WarmupLinear, WarmupStep
from toolkit.callbacks import CollapseMonitor, NonFiniteGuard, SafeCheckpoint, TrustRatioMonitor
from toolkit.optim import LARS

pytestmark = pytest.mark.slow


def by_name(runner, key):
    groups = runner.optimizers[0].param_groups
    return {name: group[key] for group in groups for name in group["param_names"]}


class SaveEpochs(Callback):
    """From a checkpoint of an epoch's last batch, Lightning skips the next epoch's start hooks."""

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt")


class ThawOnly(Thaw):
    def finetune_function(self, module, epoch, optimizer):
        if epoch in (1, 2):
            (self.make_trainable if epoch == 1 else self.freeze)(module.backbone)


@pytest.mark.parametrize("step", [4, 8, 12])
@pytest.mark.parametrize("rules", [[], [Rule("backbone.0.weight", optimizer=partial(LARS, lr=1))]])
@pytest.mark.parametrize("callback", [partial(BackboneFinetuning, 1), Thaw, ThawOnly])
def test_fine_tuning_resumes_to_the_unbroken_run(callback, rules, step):
    def run(ckpt_path=None):
        model, runner = build(True, AdamW, rules=rules), trainer(max_epochs=4, limit_val_batches=0)
        runner.callbacks += [callback(), SaveEpochs()]
        runner.fit(model, ckpt_path=ckpt_path, weights_only=True)
        return list(model.state_dict().values())

    unbroken = run()
    assert_same(run(f"{step}.ckpt"), unbroken, 1e-7)
    assert not torch.equal(unbroken[0], build(True).backbone[0].weight)


def test_a_thawed_backbone_keeps_the_exclusion_and_its_rules_and_takes_new_settings():
    def run(epochs, eps, ckpt_path=None):
        rules = [Rule("backbone.0.weight", lr_scale=0.5)]
        model = build(True, partial(AdamW, weight_decay=0.1, eps=eps), schedule=None, rules=rules)
        callback = BackboneFinetuning(1, backbone_initial_ratio_lr=0.01)
        runner = trainer(max_epochs=epochs, callbacks=[callback, SaveEpochs()], limit_val_batches=0)
        runner.fit(model, ckpt_path=ckpt_path)
        return runner

    run(2, 1e-8)
    runner = run(3, 1e-6, "8.ckpt")
    lrs, decays = by_name(runner, "lr"), by_name(runner, "weight_decay")
    names = "backbone.0.weight", "backbone.0.bias", "head.bias"
    assert [lrs[name] for name in names] == pytest.approx([0.0005, 0.001, 0.05])
    assert [decays[name] for name in names] == [0.1, 0, 0]
    assert set(by_name(runner, "eps").values()) == {1e-6}


def test_a_plain_fine_tuning_run_is_taken_over_after_its_thaw():
    def run(mixin, ckpt_path=None):
        callbacks = [BackboneFinetuning(1), SaveEpochs()]
        runner = trainer(max_epochs=4, callbacks=callbacks, limit_val_batches=0)
        runner.fit(
            model := build(mixin, saved_order=["head.weight", "backbone.1.*", "head.*", "*"]),
            ckpt_path=ckpt_path,
        )
        return list(model.parameters())

    plain = run(False)
    assert_same(run(True, "8.ckpt"), plain, 1e-6)


class Growing(Model):
    """It thaws a layer and gains one, and adds both as it would without the mixin."""

    def setup(self, stage):
        self.backbone[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.head = nn.Sequential(self.head, nn.Linear(6, 6))
            for layer in (self.backbone[0].requires_grad_(), self.head[1]):
                self.optimizers().add_param_group({"params": layer.parameters(), "lr": 0.01})


def test_a_module_may_add_groups_itself():
    models = [build(mixin, kind=Growing) for mixin in (True, False)]
    for model in models:
        torch.manual_seed(1)
        trainer(max_epochs=3, limit_val_batches=0).fit(model)
    assert_same(models[0].parameters(), models[1].parameters(), 1e-6)


def test_what_a_module_has_thawed_and_added_trains_on_after_a_resume():
    class Thawing(Growing):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                params = self.backbone[0].requires_grad_().parameters()
                self.optimizers().add_param_group({"params": params, "lr": 0.01})

    models = [build(True, kind=Thawing) for _ in range(2)]
    for model, path in zip(models, (None, "8.ckpt"), strict=True):
        trainer(max_epochs=3, callbacks=[SaveEpochs()]).fit(model, ckpt_path=path)
    assert_same(models[0].parameters(), models[1].parameters())


def test_a_found_lr_is_the_peak_under_scaling_and_rules_also_after_a_resume():
    def model():
        rules = [Rule("head.*", lr_scale=0.5)]
        return build(True, schedule=WarmupLinear(), lr_scaling="linear", rules=rules)

    finder = LearningRateFinder(num_training_steps=16, **SWEEP)
    runner, first = (
        trainer(max_epochs=4, callbacks=[finder, record := Record(), SaveAt(4)]),
        model(),
    )
    runner.fit(first)
    assert first.lr != 0.05 and record.rows[0] == pytest.approx([first.lr] * 2 + [first.lr / 2] * 2)
    trainer(max_epochs=4, callbacks=[resumed := Record()]).fit(model(), ckpt_path="4.ckpt")
    assert resumed.rows == record.rows[4:]


def test_the_sweep_keeps_the_rules_ratios_and_the_user_may_choose_from_it():
    ratios = []

    class Watched(SGD):
        def step(self, closure=None):
            ratios.append(self.param_groups[-1]["lr"] / self.param_groups[0]["lr"])
            return closure()

    model = build(True, Watched, schedule=None, rules=[Rule("head.*", lr_scale=0.5)])
    runner = trainer(max_steps=1, callbacks=[record := Record()])
    Tuner(runner).lr_find(model, num_training=6, update_attr=False, **SWEEP)
    assert ratios == pytest.approx([0.5] * 6)
    model.lr = 0.25
    runner.fit(model)
    assert record.first == [0.25]


def test_the_schedule_and_the_scaling_follow_a_found_batch_size():
    model = build(True, schedule=WarmupLinear(), lr_scaling="linear")
    runner = trainer(max_epochs=1, callbacks=[record := Record()])
    size = Tuner(runner).scale_batch_size(model, init_val=8, max_trials=2)
    runner.fit(model)
    assert size == 16 and record.first == pytest.approx([0.05 / 16, 0.025 / 16])


class Order(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append((batch[0][0, 0].item(), torch.rand(()).item()))


@pytest.mark.parametrize("saved", ["epoch end", "validation end", "last batch"])
def test_a_shuffled_loader_resumes_in_the_unbroken_runs_order(saved):
    def run(ckpt_path=None, seed=0):
        model, order = build(True), Order()
        seed_everything(seed, verbose=False)
        when = {"save_on_train_epoch_end": saved == "epoch end", "save_top_k": -1}
        when |= {"every_n_train_steps": 4} if saved == "last batch" else {}
        saver = ModelCheckpoint(".", "{step}", auto_insert_metric_name=False, **when)
        limits = {"limit_val_batches": 0} if saved == "last batch" else {}
        runner = trainer(
            max_epochs=4, callbacks=[order, saver], enable_checkpointing=True, **limits
        )
        runner.fit(model, loader(shuffle=True), loader(), ckpt_path=ckpt_path)
        return order.seen

    unbroken = run()
    assert run("8.ckpt") == unbroken[8:] != run("8.ckpt", seed=1)


def hydras(betas, **more):
    config = {
        "_target_": "toolkit.Optimization",
        "optimizer": {"_target_": "toolkit.optim.LaProp", "_partial_": True, "betas": betas},
        "schedule": {"_target_": "toolkit.WarmupStep", "milestone_steps": [2]},
        "rules": [
            {
                "_target_": "toolkit.Rule",
                "match": "*.0.weight",
                "options": {"betas": [0.1, 0.2]},
                "schedule": {"_target_": "toolkit.WarmupStep", "milestone_epochs": [1]},
                "optimizer": {"_target_": "torch.optim.Adam", "_partial_": True},
            }
        ],
    }
    return config | more


def test_hydra_builds_everything_and_its_changed_lists_win_at_a_resume():
    def optimization(betas):
        return instantiate(OmegaConf.create(hydras(betas)))

    (rule,) = optimization([0.9, 0.95]).rules
    assert type(rule) is Rule and rule.schedule == WarmupStep(milestone_epochs=[1])
    fit(optimization([0.9, 0.95]), max_epochs=1, callbacks=[SaveAt(4)])
    _, record = fit(optimization([0.5, 0.6]), max_steps=5, ckpt_path="4.ckpt", key="betas")
    assert [list(betas) for betas in record.rows[0]] == [[0.5, 0.6]] * 2 + [[0.1, 0.2]]
    stored = Regressor.load_from_checkpoint("4.ckpt").optimization
    assert stored.optimizer.keywords == {"betas": [0.9, 0.95]}


def test_hydra_builds_a_module_with_a_list():
    each = [hydras([0.9, 0.95], parameters=[name]) for name in ("gen*", "critic.*")]
    model = instantiate({"_target_": f"{GAN.__module__}.GAN", "optimization": each})
    trainer(max_epochs=1, callbacks=[SaveAt(6)]).fit(model, loader())
    loaded = GAN.load_from_checkpoint("6.ckpt", weights_only=True)
    assert [one.parameters for one in loaded.optimization] == [["gen*"], ["critic.*"]]


class Logged(OptimizerMixin, LightningModule):
    training_step, forward = Regressor.training_step, Regressor.forward

    def __init__(self, optimization: Optimization, width: int = 6):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.optimization = nn.Linear(6, width), optimization

    def train_dataloader(self):
        return loader()


def test_loggers_get_readable_settings():
    optimization = Optimization(partial(LARS, lr=0.3), WarmupCosine(), rules=[Rule(nn.Linear)])
    loggers = [kind(".", name=kind.__name__, version="") for kind in (CSVLogger, TensorBoardLogger)]
    trainer(max_steps=1, logger=loggers).fit(Logged(optimization))
    for logger in loggers:
        logged = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())["optimization"]
        assert logged["optimizer"] == {"class": "LARS", "lr": 0.3}
        assert logged["schedule"]["class"] == "WarmupCosine"
        assert logged["rules"] == [{"class": "Rule", "match": "torch.nn.modules.linear.Linear"}]


def test_a_module_that_only_calls_configure_can_log_it_too():
    class Calling(LightningModule):
        training_step, forward = Regressor.training_step, Regressor.forward

        def __init__(self, optimization):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Linear(6, 6)

        def configure_optimizers(self):
            return self.hparams.optimization.configure(self)

    logger = CSVLogger(".", name="", version="")
    trainer(max_steps=1, logger=logger).fit(Calling(Optimization(SGD, WarmupCosine())), loader())
    assert "WarmupCosine(" in yaml.safe_load(Path("hparams.yaml").read_text())["optimization"]


class InParts(OptimizerMixin, LightningModule):
    training_step, forward = Regressor.training_step, Regressor.forward

    def __init__(self, schedule, rules):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.optimization = nn.Linear(6, 6), Optimization(SGD, schedule, rules=rules)


@pytest.mark.parametrize("weights_only", [None, False])
def test_a_schedule_and_rules_as_hyperparameters_of_their_own(weights_only):
    model = InParts(WarmupStep(milestone_steps=[1]), [Rule("net.*", lr_scale=2)])
    trainer(max_steps=1, logger=CSVLogger("."), callbacks=[SaveAt(1)]).fit(model, loader())
    with Path("1.ckpt").open("rb") as file:
        loaded = InParts.load_from_checkpoint(file, weights_only=weights_only)
    assert loaded.optimization == model.optimization


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def run(*words, module=Logged, **settings):
        defaults = {
            "enable_progress_bar": False,
            "accelerator": "cpu",
            "callbacks": [SaveAt(4)],
        }
        return LightningCLI(module, args=["fit", *words], trainer_defaults=defaults, **settings)

    return run


def test_the_command_line_wins_over_the_checkpoint_in_ones_own_cli(cli):
    flag = "--model.optimization"
    first = [f"{flag}.optimizer=toolkit.optim.Adamax", f"{flag}.optimizer.lr=0.1"]
    cli(*first, f"{flag}.schedule=WarmupCosine", "--trainer.max_epochs=1")
    resumed = cli(
        *first[:1], f"{flag}.optimizer.lr=0.001", "--trainer.max_epochs=2", "--ckpt_path=4.ckpt"
    )
    assert set(by_name(resumed.trainer, "initial_lr").values()) == {0.001}
    assert resumed.model.optimization.schedule == WarmupCosine()  # which only the checkpoint has
    config = yaml.safe_load(Path(resumed.trainer.log_dir, "config.yaml").read_text())
    stored = torch.load(resumed.trainer.checkpoint_callback.best_model_path)["hyper_parameters"]
    for settings in (config["model"], stored):
        assert settings["optimization"]["optimizer"]["init_args"]["lr"] == 0.001


@pytest.mark.parametrize("saver", [SaveConfigCallback, None])
@pytest.mark.parametrize("as_dict", [True, False])
def test_and_without_the_clis_callback_or_with_a_dict(cli, saver, as_dict):
    def run(lr, epochs, **resume):
        optimizer = {"class_path": "toolkit.optim.Adamax", "init_args": {"lr": lr}}
        given = {"model": {"optimization": {"optimizer": optimizer}}, **resume}
        given["trainer"] = {"max_epochs": epochs, "accelerator": "cpu"}
        args = {"fit": given} if as_dict else ["fit", f"--config={json.dumps(given)}"]
        return LightningCLI(Logged, args=args, save_config_callback=saver).trainer

    path = run(0.1, 1).checkpoint_callback.best_model_path
    assert set(by_name(run(0.001, 2, ckpt_path=path), "lr").values()) == {0.001}


@pytest.mark.slow
def test_spawned_ranks_without_that_callback_are_an_error(cli):
    words = ["--model.optimization.optimizer=torch.optim.SGD", "--trainer.max_epochs=1"]
    cli(*words)
    settings = {"strategy": "ddp_spawn", "accelerator": "cpu", "devices": 1}
    with pytest.raises(Exception, match="save_config_callback"):
        LightningCLI(
            Logged,
            args=["fit", *words, "--ckpt_path=4.ckpt"],
            trainer_defaults=settings,
            save_config_callback=None,
        )


def test_rich_rules_from_yaml_under_a_subclass_cli(cli):
    def words(lr):
        rule = {
            "match": "net.weight",
            "optimizer": {"class_path": "torch.optim.Muon", "init_args": {"lr": lr}},
            "options": {"momentum": 0.5},
            "schedule": {
                "class_path": "toolkit.Delayed",
                "init_args": {"schedule": {"class_path": "toolkit.WarmupConstant"}, "steps": 1},
            },
        }
        optimization = {"optimizer": "torch.optim.AdamW", "rules": [rule]}
        model = {"class_path": f"{__name__}.Logged", "init_args": {"optimization": optimization}}
        Path("run.yaml").write_text(yaml.dump({"model": model}))
        return "--config=run.yaml", f"--trainer.max_epochs={1 if lr == 0.1 else 2}"

    cli(*words(0.1), subclass_mode_model=True)
    resumed = cli(*words(0.2), "--ckpt_path=4.ckpt", subclass_mode_model=True)
    assert by_name(resumed.trainer, "lr") == {"net.weight": 0.2, "net.bias": 1e-3}
    assert Logged.load_from_checkpoint("4.ckpt").optimization.rules[0].options == {"momentum": 0.5}


class TypedGAN(GAN):
    def __init__(self, optimization: list[Optimization]):
        super().__init__(optimization)

    def train_dataloader(self):
        return loader(16)


def test_a_list_from_yaml_is_saved_loaded_and_changed_at_a_resume(cli):
    def words(lr, epochs):
        optimizer = {"class_path": "toolkit.optim.LaProp", "init_args": {"lr": lr}}
        each = [{"optimizer": optimizer, "parameters": p} for p in ("gen*", ["critic.*"])]
        Path("run.yaml").write_text(yaml.dump({"model": {"optimization": each}}))
        return "--config=run.yaml", f"--trainer.max_epochs={epochs}"

    path = cli(*words(0.1, 1), module=TypedGAN).trainer.checkpoint_callback.best_model_path
    loaded = TypedGAN.load_from_checkpoint(path)
    assert [one.parameters for one in loaded.optimization] == ["gen*", ["critic.*"]]
    resumed = cli(*words(0.01, 2), f"--ckpt_path={path}", module=TypedGAN)
    assert [one.param_groups[0]["lr"] for one in resumed.trainer.optimizers] == [0.01] * 2
    again = TypedGAN.load_from_checkpoint(resumed.trainer.checkpoint_callback.best_model_path)
    assert again.optimization[0].optimizer(again.parameters()).defaults["lr"] == 0.01


def test_pytorch_lightning_saves_data_resumes_and_takes_our_callbacks():
    import pytorch_lightning as legacy

    class Old(OptimizerMixin, legacy.LightningModule):
        training_step, forward = Regressor.training_step, Regressor.forward

        def __init__(self, optimization):
            super().__init__()
            self.save_hyperparameters()
            self.net, self.optimization = Regressor(optimization).net, optimization

    def run(model, epochs, ckpt_path=None):
        ours = [
            SafeCheckpoint("."),
            NonFiniteGuard(),
            TrustRatioMonitor(),
            CollapseMonitor(dataset()),
        ]
        runner = trainer(
            legacy.Trainer, max_epochs=epochs, callbacks=ours, enable_checkpointing=True
        )
        runner.fit(model, loader(), ckpt_path=ckpt_path, weights_only=True)
        assert "val/feature_std" in runner.callback_metrics

    optimization = Optimization(partial(LARS, lr=1), WarmupCosine(), total_steps=8)
    run(Old(optimization), 1)
    run(model := Old.load_from_checkpoint("last.ckpt"), 2, "last.ckpt")
    assert_same(model.parameters(), fit(optimization, max_epochs=2)[0].parameters())
    with pytest.raises(TypeError, match="after LightningModule"):
        type("Wrong", (legacy.LightningModule, OptimizerMixin), {})


def test_weight_averaging_keeps_the_lr_after_a_resume():
    def run(mixin, ckpt_path=None):
        callbacks = [StochasticWeightAveraging(0.01, 2, 3), record := Record(), SaveEpochs()]
        runner = trainer(max_epochs=5, callbacks=callbacks, limit_val_batches=0)
        runner.fit(build(mixin), ckpt_path=ckpt_path, weights_only=False)
        return record.first

    plain, ours = ([run(mixin), run(mixin, "12.ckpt")] for mixin in (False, True))
    assert ours == [pytest.approx(lrs) for lrs in plain]

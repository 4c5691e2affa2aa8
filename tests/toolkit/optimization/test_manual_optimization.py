import csv
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch.optim import SGD

from tests.modules import Regressor, SaveAt, loader, trainer
from tests.optimizer_cases import assert_same
from tests.processes import ROOT
from tests.toolkit.optimization.by_hand import GAN
from toolkit import Optimization, Refusal, WarmupLinear
from toolkit.callbacks import NonFiniteGuard, SafeCheckpoint, TrustRatioMonitor
from toolkit.optim import LARS, LARSWrapper

sgd = partial(SGD, lr=0.01)


def gan(optimizer=sgd, **settings):
    return GAN(
        [
            Optimization(optimizer, WarmupLinear(), parameters=f"{name}.*", **settings)
            for name in ("generator", "critic")
        ]
    )


class Factors(Callback):
    """Each optimizer's lr at each of its steps, as a share of the peak."""

    def __init__(self):
        self.seen = [[], []]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen[trainer.optimizers.index(optimizer)].append(optimizer.param_groups[0]["lr"] * 100)


def factors(model, ckpt_path=None, callbacks=(), **settings):
    runner = trainer(callbacks=[record := Factors(), *callbacks], **settings)
    runner.fit(model, loader(), ckpt_path=ckpt_path)
    return record.seen


def line(total):
    return [1 - step / total for step in range(total)]


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 72}])
def test_each_schedule_spans_its_own_optimizers_steps(limit, stepped):
    model = gan()
    model.steps_its_schedulers = stepped
    generator, critic = factors(model, **limit)
    assert generator == pytest.approx(line(12))
    assert critic[5:] == pytest.approx(line(60)[5:])
    assert critic[:5] == pytest.approx(line(60)[:5], abs=0.03)  # its pace is not known yet


@pytest.mark.parametrize("turn", [0, 1])
def test_an_optimizer_that_sits_batches_out_also_after_a_resume(turn):
    def run(**settings):
        model = gan()
        model.turns = lambda index: [1, 0] if index % 2 == turn else [1]
        return factors(model, max_epochs=3, **settings)

    assert run(callbacks=[SaveAt(6)]) == [pytest.approx(line(6)), pytest.approx(line(12))]
    assert run(ckpt_path="6.ckpt") == [pytest.approx(line(6)[2:]), pytest.approx(line(12)[4:])]


def test_total_steps_is_exact_from_the_first_step():
    assert factors(gan(total_steps=20), max_epochs=1)[1] == pytest.approx(line(20))


def test_scheduled_follows_the_optimizer_that_it_is_told():
    factors(model := gan(total_steps=100), max_epochs=1)
    assert [model.scheduled(lambda step: step, index) for index in (0, 1)] == [4, 20]


class TwoPhases(torch.optim.Optimizer):
    """As the usual class for SAM: the inner optimizer steps, and `step` is never called."""

    def __init__(self, params, **settings):
        super().__init__(params, settings)
        self.base_optimizer = SGD(self.param_groups, **settings)

    def second_step(self):
        self.base_optimizer.step()


@pytest.mark.parametrize(
    ("settings", "method"),
    [({"optimizer": partial(TwoPhases, lr=1)}, "second_step"), ({"wrapper": LARSWrapper}, "step")],
)
def test_a_wrappers_step_counts_once(settings, method):
    class Manual(Regressor):
        def training_step(self, batch):
            seen.append([self.optimizers().param_groups[0][key] for key in ("lr", "weight_decay")])
            self.manual_backward(super().training_step(batch))
            getattr(self.optimizers(), method)()

    settings = {"optimizer": partial(SGD, lr=1), **settings}
    settings["optimizer"] = partial(settings["optimizer"], weight_decay=1)
    schedules = dict.fromkeys(("schedule", "weight_decay_schedule"), WarmupLinear())
    model, seen = Manual(Optimization(**settings, **schedules)), []
    model.automatic_optimization = False
    trainer(max_epochs=1).fit(model, loader())
    assert seen == [[factor] * 2 for factor in line(4)]


def test_configure_serves_a_list_without_the_mixin():
    class Plain(LightningModule):
        training_step, turns = GAN.training_step, GAN.turns
        critic_loss, generator_loss = GAN.critic_loss, GAN.generator_loss
        steps_its_schedulers = False

        def configure_optimizers(self):
            return [optimization.configure(self) for optimization in twin.optimization]

    model, twin = Plain(), gan()
    model.automatic_optimization, model.generator, model.critic = False, twin.generator, twin.critic
    assert factors(model, max_epochs=2) == factors(gan(), max_epochs=2)


def test_a_list_comes_back_from_a_checkpoint():
    factors(unbroken := gan(), max_epochs=2, callbacks=[SaveAt(24)])
    factors(model := GAN.load_from_checkpoint("24.ckpt"), "24.ckpt", max_epochs=2)
    assert_same(model.parameters(), unbroken.parameters())


def test_what_a_list_cannot_do_is_an_error_or_warned_of():
    (model := gan()).automatic_optimization = True
    with pytest.raises(Refusal, match=r"automatic_optimization = False.*Rule"):
        factors(model)
    with pytest.raises(Refusal, match=r"would both train critic\."):
        factors(GAN([Optimization(sgd), Optimization(sgd, parameters="critic.*")]))
    with pytest.raises(Refusal, match=r"parameters 'critik\.\*' matches no parameter.*critic"):
        factors(GAN([Optimization(sgd, parameters="critik.*")]))
    partly = [Optimization(sgd, parameters=p) for p in ("gen*", ["critic.0.*", "critic.2.bias"])]
    with pytest.warns(UserWarning, match=r"no Optimization trains critic\.2\.weight\. "):
        factors(GAN(partly), max_steps=1)


def test_our_callbacks_serve_each_optimizer():
    logger = CSVLogger(".", name="", version="")
    saver, saved = SafeCheckpoint(".", every_n_steps=10), []
    watcher = Callback()
    watcher.on_train_batch_start = lambda *_: saved.append(saver.saved_step)
    callbacks = [TrustRatioMonitor(12), saver, watcher]
    model = gan(partial(LARS, lr=0.01))
    factors(model, max_epochs=1, callbacks=callbacks, logger=logger, enable_checkpointing=True)
    rows = list(csv.DictReader(Path("metrics.csv").read_text().splitlines()))
    steps = {
        n: [r["step"] for r in rows if r[f"trust_ratio/{n}.0.weight"]]
        for n in ("critic", "generator")
    }
    assert steps == {"critic": ["0", "12"], "generator": ["5", "17"]}
    assert saved == [0, 0, 12, 12]


def test_the_guard_skips_only_the_optimizer_whose_step_is_bad():
    class Poison(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch[0].fill_(torch.nan)  # which only the critic sees

    model, before = gan(), list(gan().parameters())
    with pytest.warns(UserWarning, match="gradients of critic"), pytest.raises(FloatingPointError):
        factors(model, max_epochs=1, callbacks=[Poison(), NonFiniteGuard("skip", max_skips=7)])
    assert_same(model.critic.parameters(), before[4:])
    assert model.generator[0].weight.isfinite().all()
    assert not torch.equal(model.generator[0].weight, before[0])


@pytest.mark.slow
def test_the_gan_example_learns():
    assert runpy.run_path(str(ROOT / "examples/gan.py"), run_name="__main__")["miss"] < 0.2


@pytest.mark.slow
def test_the_sam_example_learns():
    names = runpy.run_path(str(ROOT / "examples/sam.py"), run_name="__main__")
    assert names["trainer"].callback_metrics["val/top1"] > 0.9

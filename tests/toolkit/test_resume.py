import math
from functools import partial

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.optim import SGD, AdamW, lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.modules import Record, Regressor, SaveAt, dataset, fit, loader, trainer
from tests.optimizer_cases import KERNEL_CASES, assert_same
from toolkit import Optimization, Rule, WarmupCosine, WarmupLinear
from toolkit.optim import LARS, Adamax, LaProp, LARSWrapper

COSINE = WarmupCosine(warmup_steps=2)
adamax = partial(Adamax, lr=0.01, weight_decay=0.1)


@pytest.mark.parametrize(
    "optimization",
    [
        *(
            Optimization(case, COSINE, "linear", weight_decay_schedule=COSINE)
            for case in KERNEL_CASES
        ),
        Optimization(AdamW, partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12)),
        Optimization(partial(SGD, lr=0.1, momentum=0.9), lr_scaling="sqrt", wrapper=LARSWrapper),
    ],
)
def test_nothing_changed_goes_on_bit_for_bit_and_the_loader_keeps_its_place(optimization, changes):
    def run(**settings):
        return fit(optimization, StatefulDataLoader(dataset(), 8), max_epochs=3, **settings)

    unbroken, record = run(callbacks=[SaveAt(6)])
    resumed, rest = run(ckpt_path="6.ckpt")
    assert rest.rows == record.rows[6:]
    assert_same(resumed.parameters(), unbroken.parameters())
    assert changes == []


@pytest.mark.parametrize("schedule", [None, COSINE])
@pytest.mark.parametrize(
    ("key", "new"), [("lr", 0.5), ("betas", (0.5, 0.6)), ("weight_decay", 0.3)]
)
def test_the_users_setting_wins_and_is_logged(key, new, schedule, changes):
    changed = Optimization(partial(adamax, **{key: new}), schedule)
    fit(Optimization(adamax, schedule), max_epochs=2, callbacks=[SaveAt(4)])
    _, resumed = fit(changed, max_epochs=2, ckpt_path="4.ckpt", key=key)
    assert resumed.rows == fit(changed, max_epochs=2, key=key)[1].rows[4:]
    (line,) = changes
    values = {"lr": "0.01 -> 0.5", "betas": "0.999] -> [0.5, 0.6]", "weight_decay": "0.1 -> 0.3"}
    assert key in line and line.endswith(values[key])


def test_added_epochs_stretch_the_schedule(changes):
    optimization = Optimization(partial(SGD, lr=0.1), WarmupCosine())
    fit(optimization, max_epochs=1, callbacks=[SaveAt(4)])
    _, record = fit(optimization, max_epochs=2, ckpt_path="4.ckpt")
    assert record.first == pytest.approx(
        [0.05 * (1 + math.cos(math.pi * s / 8)) for s in range(4, 8)]
    )
    assert changes == ["Changed total steps: 4 -> 8"]


@pytest.mark.parametrize("batch_size", [4, 16])
def test_another_batch_size_keeps_the_place_in_epochs(batch_size, changes):
    optimization = Optimization(partial(SGD, lr=1), WarmupLinear(), "linear")
    first = trainer(max_epochs=2)
    first.fit(Regressor(optimization), loader())
    first.save_checkpoint("two.ckpt")
    _, resumed = fit(optimization, loader(batch_size), "two.ckpt", max_epochs=4)
    _, fresh = fit(optimization, loader(batch_size), max_epochs=4)
    assert resumed.rows == fresh.rows[len(fresh.rows) // 2 :]
    assert f"Changed batch size: 8 -> {batch_size}" in changes


def test_a_dropped_schedule_leaves_the_configured_values():
    fit(
        Optimization(adamax, COSINE, weight_decay_schedule=COSINE),
        max_steps=8,
        callbacks=[SaveAt(4)],
    )
    for key, value in (("lr", 0.01), ("weight_decay", 0.1)):
        assert (
            fit(Optimization(adamax), None, "4.ckpt", max_steps=6, key=key)[1].first == [value] * 2
        )


@pytest.mark.parametrize("optimizer", [adamax, AdamW])
def test_state_follows_names_when_rules_change(optimizer):
    # Every matrix has one shape, and so has every vector: a mix-up would raise nothing.
    unbroken, _ = fit(Optimization(optimizer), max_epochs=2, callbacks=[SaveAt(4)])
    rules = [Rule("net.0.*", lr_scale=1 + 1e-12), Rule("net.3.bias", lr_scale=1 - 1e-12)]
    resumed, _ = fit(Optimization(optimizer, rules=rules), max_epochs=2, ckpt_path="4.ckpt")
    assert_same(resumed.parameters(), unbroken.parameters(), 1e-7)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (adamax, LaProp, "LaProp.*Adamax"),
        (adamax, torch.optim.Adamax, r"torch\.Adamax.*toolkit\.Adamax"),
        (SGD, lambda groups: LARSWrapper(SGD(groups)), "LARSWrapper"),
        (partial(LARS, lr=1), partial(LARS, lr=1, variant="simclr"), "variant simclr.*moco"),
    ],
)
def test_another_optimizer_is_an_error(old, new, cause):
    fit(Optimization(old), max_epochs=1, callbacks=[SaveAt(4)])
    with pytest.raises(ValueError, match=cause):
        fit(Optimization(new), max_epochs=2, ckpt_path="4.ckpt")


def test_a_model_built_in_python_loads_and_trains_on():
    rules = [Rule(torch.nn.LayerNorm, lr_scale=2), Rule("net.0.*", weight_decay=0.2)]
    optimization = Optimization(partial(adamax, betas=(0.8, 0.9)), COSINE, "sqrt", rules)
    unbroken, _ = fit(optimization, max_epochs=2, callbacks=[SaveAt(4)])
    model = Regressor.load_from_checkpoint("4.ckpt", weights_only=True)
    trainer(max_epochs=2).fit(model, loader(), ckpt_path="4.ckpt", weights_only=True)
    assert_same(model.parameters(), unbroken.parameters())


def test_a_lambda_loads_for_inference_and_is_asked_for_to_train():
    trained, _ = fit(Optimization(lambda groups: SGD(groups)), max_epochs=1, callbacks=[SaveAt(4)])
    model = Regressor.load_from_checkpoint("4.ckpt", weights_only=True)
    assert_same(model.parameters(), trained.parameters())
    with pytest.raises(ValueError, match="pass the Optimization"):
        trainer(max_epochs=1).fit(model, loader())


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_a_model_built_by_a_users_cli_loads():
    arguments = [
        "--model.optimization.optimizer=toolkit.optim.LARS",
        "--model.optimization.optimizer.lr=0.25",
    ]
    cli = LightningCLI(Regressor, args=arguments, run=False, auto_configure_optimizers=False)
    trainer(max_epochs=1, callbacks=[SaveAt(4)]).fit(cli.model, loader())
    model, record = Regressor.load_from_checkpoint("4.ckpt", weights_only=True), Record()
    assert_same(model.parameters(), cli.model.parameters())
    trainer(max_steps=1, callbacks=[record]).fit(model, loader())
    assert record.first == [0.25]


def test_another_batch_size_within_an_epoch_goes_on_at_the_same_sample():
    optimization = Optimization(partial(SGD, lr=1), WarmupLinear())
    fit(optimization, max_epochs=3, callbacks=[SaveAt(6)])  # two batches into the second epoch
    _, record = fit(optimization, loader(4), "6.ckpt", max_epochs=3)
    assert record.first == pytest.approx([1 - step / 24 for step in range(8 + 4, 24)])


def test_a_wrappers_and_a_torch_schedulers_changes_are_logged(changes):
    def optimization(eta, gamma):
        schedule = partial(lr_scheduler.ExponentialLR, gamma=gamma)
        return Optimization(partial(SGD, lr=1), schedule, wrapper=partial(LARSWrapper, eta=eta))

    fit(optimization(0.01, 0.5), max_steps=2, callbacks=[SaveAt(1)])
    _, record = fit(optimization(0.02, 0.25), max_steps=2, ckpt_path="1.ckpt")
    schedule, eta = changes
    assert eta == "Changed eta: 0.01 -> 0.02" and record.first == [0.25]
    assert "gamma=0.5" in schedule and "gamma=0.25" in schedule

"""A resume that cannot get back says so, and `exact_resume=False` leaves Lightning alone."""

import logging
import random
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.modules import Regressor, SaveAt, trainer
from tests.toolkit.resume.set_up_data import Cursor, Numbers, OwnLoader, Sampler, one_by_one
from toolkit import Optimization
from toolkit.support.find_generators import find_generators
from toolkit.support.random_state import Generators

pytestmark = pytest.mark.filterwarnings("ignore")
sgd = partial(torch.optim.SGD, lr=0.01)
rows = partial(Numbers, offset=0, noisy=False)
SHARED = random.Random(0)


class Noting(Regressor):
    def __init__(self, **settings):
        super().__init__(Optimization(sgd, **settings))
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.net(torch.rand(1, 6) + batch.float().mean()).square().mean()


class Plain(Noting):
    def __init__(self):
        super().__init__()
        self.optimization = None

    def configure_optimizers(self):
        return sgd(self.parameters())


def seen(model, loader, *callbacks, ckpt_path=None, **settings):
    seed_everything(0, verbose=False)
    runner = trainer(callbacks=list(callbacks), **{"max_epochs": 1} | settings)
    runner.fit(model, loader, ckpt_path=ckpt_path)
    return model.seen


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO)
    return caplog


class Forgetful(OwnLoader):
    def load_state_dict(self, state):
        pass


class Silent(OwnLoader):
    def state_dict(self):
        if self.given == 1:
            raise NotImplementedError
        return super().state_dict()


def test_a_loader_that_ignores_its_state_is_read_up_to_its_place(log):
    unbroken = seen(Noting(), Forgetful(rows(12), 2), SaveAt(3))
    assert seen(Noting(), Forgetful(rows(12), 2), ckpt_path="3.ckpt") == unbroken[3:]
    assert "starts over" not in log.text


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (lambda: Silent(rows(12), 2),) * 2,
        (lambda: OwnLoader(rows(12), 2), lambda: OwnLoader(rows(12), 3)),
        (
            lambda: StatefulDataLoader(rows(12), 2),
            lambda: StatefulDataLoader(rows(12), 2, num_workers=1),
        ),
        (lambda: iter(torch.arange(12).split(2)),) * 2,
    ],
    ids=["no state to be had", "another batch size", "other workers", "an iterator"],
)
def test_where_a_stream_cannot_get_back_its_epoch_starts_over_whole(first, then, log):
    assert len(seen(Noting(), first(), SaveAt(3))) == 6
    resumed = seen(Noting(), then(), ckpt_path="3.ckpt")
    assert torch.tensor(resumed).flatten().tolist() == list(range(12))
    assert "Epoch 0 starts over" in log.text


def test_a_reloaded_loader_whose_first_pass_shuffles_otherwise_resumes_after_its_first_batch(log):
    class Reloading(Noting):
        def train_dataloader(self):
            workers = {"num_workers": 1, "persistent_workers": True}
            return StatefulDataLoader(rows(8), 2, shuffle=True, **workers)

    settings = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    unbroken = seen(Reloading(), None, SaveAt(5), **settings)
    assert seen(Reloading(), None, ckpt_path="5.ckpt", **settings) == unbroken[5:]
    assert "starts over" not in log.text


def test_an_iterator_that_spans_epochs_says_that_it_starts_over(log):
    settings = {"max_epochs": 2, "limit_train_batches": 2, "enable_checkpointing": True}
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    seen(Noting(), iter(torch.arange(12).split(2)), saver, **settings)
    seen(Noting(), iter(torch.arange(12).split(2)), ckpt_path="epoch=0.ckpt", **settings)
    assert "Epoch 1 starts over" in log.text


def test_a_sampler_that_draws_for_each_batch_resumes_late_in_its_pass():
    def loader():
        return DataLoader(rows(100), 2, sampler=one_by_one(100))

    unbroken = seen(Noting(), loader(), SaveAt(30))
    assert seen(Noting(), loader(), SaveAt(33), ckpt_path="30.ckpt") == unbroken[30:]
    assert seen(Noting(), loader(), ckpt_path="33.ckpt") == unbroken[33:]


def test_batches_that_are_iterators_of_indices_train_as_without_the_mixin():
    def loader():
        return DataLoader(rows(4), batch_sampler=Sampler(lambda: [iter([0, 1]), iter([2, 3])]))

    assert seen(Noting(), loader()) == seen(Plain(), loader()) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_that_were_started_early_give_plain_lightnings_samples(workers):
    early = LambdaCallback(setup=lambda runner, *_, **__: runner.estimated_stepping_batches)
    loader = partial(DataLoader, rows(12), 2, shuffle=True, num_workers=workers)
    assert seen(Noting(), loader(), early, max_epochs=2) == seen(
        Plain(), loader(), early, max_epochs=2
    )


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(rows(12), 2, shuffle=True),
        lambda: StatefulDataLoader(Cursor(rows(12)), 2),
    ],
)
def test_without_exact_resume_the_loop_and_a_resume_are_lightnings(loader):
    class Look(Callback):
        def on_train_batch_start(self, runner, *_):
            owners = (runner, runner.fit_loop, runner.fit_loop.epoch_loop)
            looks.append([sorted(vars(owner)) for owner in owners])
            assert runner.fit_loop._combined_loader.flattened == [runner.train_dataloader]

    looks, resumed = [], []
    for make in (Plain, partial(Noting, exact_resume=False)):
        seen(make(), loader(), SaveAt(2), Look())
        assert "layerwise_resume" not in torch.load("2.ckpt")
        resumed.append(seen(make(), loader(), ckpt_path="2.ckpt", max_epochs=2))
    assert resumed[0] == resumed[1] and looks[0] == looks[-1]


def test_generators_are_found_wherever_they_lie():
    class Uses:
        def __call__(self):
            return SHARED.random()

    def closure(generator):
        return lambda: generator

    own = [torch.Generator() for _ in range(4)]
    holder = LightningDataModule()
    holder.parts = [{"secret": own[0]}, partial(print, own[1]), closure(own[2]), Uses(), holder]
    holder.many = [[own[3]], *([number] for number in range(2000))]
    found = find_generators([holder])
    assert set(found.values()) == {*own, SHARED} and "secret" not in str(list(found))


def test_a_validations_end_hook_that_cannot_run_again_does_not_stop_a_resume():
    class Summing(Noting):
        def validation_step(self, batch):
            self.outputs = batch

        def on_validation_end(self):
            del self.outputs

        def val_dataloader(self):
            return DataLoader(rows(2))

    saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
    settings = {"val_check_interval": 2, "enable_checkpointing": True}
    unbroken = seen(Summing(), DataLoader(rows(12), 2), saver, **settings)
    with pytest.warns(UserWarning, match="without its last on_validation_end"):
        resumed = seen(Summing(), DataLoader(rows(12), 2), ckpt_path="step=2.ckpt", **settings)
    assert resumed == unbroken[2:]


def test_numpys_state_is_current_after_each_kind_of_draw():
    generators = Generators()
    np.random.seed(0)
    for draw in [np.random.rand, np.random.randn, np.random.randn] * 250:  # past one whole twist
        state, expected = generators.state(), draw()
        assert "numpy" in generators.moved_since(state)
        generators.restore(state)
        assert draw() == expected

"""KNNMonitor and CollapseMonitor."""

import copy
import csv
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from tests.modules import Regressor, fit, loader, trainer
from tests.optimizer_cases import assert_same
from tests.reference.knn import knn_accuracy, labelled_points
from toolkit import Optimization
from toolkit.callbacks import CollapseMonitor, KNNMonitor, knn

BANK, QUERIES = labelled_points(150, seed=0), labelled_points(201, seed=1)


def model():
    return Regressor(Optimization(partial(torch.optim.SGD, lr=0.1)), norm="BatchNorm1d")


def measured(monitor):
    runner = trainer(max_epochs=1, callbacks=[monitor])
    runner.fit(model(), loader())
    return {name: value.item() for name, value in runner.callback_metrics.items()}


@pytest.mark.parametrize("k", [1, 20, 1000])
def test_knn_equals_the_reference_in_chunks(k, monkeypatch):
    monkeypatch.setattr(knn, "QUERY_CHUNK", 64)
    monkeypatch.setattr("toolkit.support.neighbours.BANK_CHUNK", 16)
    monitor = KNNMonitor(TensorDataset(*BANK), TensorDataset(*QUERIES), k=k, features=torch.clone)
    assert measured(monitor)["val/knn_top1"] == pytest.approx(
        knn_accuracy(*BANK, *QUERIES, k, 0.07)
    )


def test_knn_keeps_to_a_loaders_subset_and_drops_no_batch():
    bank = DataLoader(TensorDataset(*BANK), 32, sampler=SubsetRandomSampler(range(50)))
    queries = DataLoader(TensorDataset(*QUERIES), 128, shuffle=True, drop_last=True)
    expected = knn_accuracy(BANK[0][:50], BANK[1][:50], *QUERIES, 20, 0.07)
    assert measured(KNNMonitor(bank, queries, features=torch.clone))[
        "val/knn_top1"
    ] == pytest.approx(expected)


def test_knn_uses_the_trainers_data_and_logs_the_untrained_model_first():
    class Classifier(Regressor):
        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            pass

    module = Classifier(model().optimization)
    networks = [copy.deepcopy(module.net), module.net]
    loaders = (DataLoader(TensorDataset(*side), 16) for side in (BANK, QUERIES))
    logger = CSVLogger(".", name="", version="")
    trainer(max_epochs=2, check_val_every_n_epoch=2, callbacks=[KNNMonitor()], logger=logger).fit(
        module, *loaders
    )
    rows = csv.DictReader(Path("metrics.csv").read_text().splitlines())
    with torch.no_grad():
        expected = [
            knn_accuracy(f(BANK[0]), BANK[1], f(QUERIES[0]), QUERIES[1], 20, 0.07) for f in networks
        ]
    assert [float(row["val/knn_top1"]) for row in rows] == pytest.approx(expected)


def test_the_monitors_leave_the_run_untouched():
    results = []
    data = TensorDataset(*BANK)
    for callbacks in ([], [KNNMonitor(data, data), CollapseMonitor(data)]):
        torch.manual_seed(0)
        module = model()
        module.net.append(torch.nn.Dropout())
        module.net.append(torch.nn.Dropout().eval())
        trainer(max_epochs=2, callbacks=callbacks).fit(module, loader(shuffle=True))
        results.append(module.state_dict().values())
    assert_same(*results)


@pytest.mark.parametrize("labels", [[], [torch.full([150], -1)], [torch.rand(150)]])
def test_knn_rejects_unlabelled_data(labels):
    with pytest.raises(ValueError, match="unlabelled"):
        measured(KNNMonitor(TensorDataset(BANK[0], *labels), TensorDataset(*QUERIES)))


@pytest.mark.filterwarnings("error:the features have collapsed")
def test_spread_and_rank_of_known_features():
    axes = torch.cat([torch.eye(6)[:4], -torch.eye(6)[:4]])
    metrics = measured(CollapseMonitor(TensorDataset(3 * axes), features=torch.clone))
    assert metrics == pytest.approx({"val/feature_std": 1, "val/effective_rank": 4})


def test_collapse_is_warned_of():
    with pytest.warns(UserWarning, match="collapsed"):
        metrics = measured(CollapseMonitor(features=torch.ones_like))
    assert metrics == pytest.approx({"val/feature_std": 0, "val/effective_rank": 1}, abs=1e-5)


def test_features_that_are_views_do_not_keep_their_source():
    sources = []

    def class_token(points):
        assert sum(not source.expired() for source in sources) <= 1
        tokens = points[:, None].repeat(1, 50, 1)
        sources.append(StorageWeakRef(tokens.untyped_storage()))
        return tokens[:, 0]

    measured(CollapseMonitor(TensorDataset(*BANK), features=class_token, batch_size=10))
    assert len(sources) == 2 * 15


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"max_epochs": 3}, [0, 4, 8, 12]),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, [0, 8, 16, 20]),
        ({"max_steps": 14, "check_val_every_n_epoch": 3}, [0, 12, 14]),
    ],
)
def test_without_validation_they_measure_at_its_interval_and_at_the_end(settings, steps):
    module, seen = model(), []
    module.embed = lambda points: seen.append(module.global_step) or points
    monitor = CollapseMonitor(TensorDataset(*BANK), features="embed")
    trainer(callbacks=[monitor], **settings).fit(module, loader())
    assert seen == steps


def test_knn_leaves_unlabelled_images_out_on_both_sides():
    bank, queries = (
        TensorDataset(points, labels.where(torch.arange(len(labels)) % 3 > 0, -1))
        for points, labels in (BANK, QUERIES)
    )
    kept = [side[data.tensors[1] >= 0] for data in (bank, queries) for side in data.tensors]
    measures = measured(KNNMonitor(bank, queries, features=torch.clone))
    assert measures["val/knn_top1"] == pytest.approx(knn_accuracy(*kept, 20, 0.07))


def test_knn_rejects_a_single_class():
    data = TensorDataset(BANK[0], torch.zeros(150, dtype=torch.long))
    with pytest.raises(ValueError, match="two classes"):
        measured(KNNMonitor(data, data))


@pytest.mark.parametrize("limit", [{"min_std": 2}, {"min_rank": 7}])
def test_either_sign_of_collapse_is_enough_but_not_before_training(limit):
    with pytest.warns(UserWarning, match="collapsed") as caught:
        measured(CollapseMonitor(TensorDataset(*BANK), features=torch.clone, **limit))
    (message,) = [str(w.message) for w in caught if "collapsed" in str(w.message)]
    assert "at step 4" in message


class Dividing(Regressor):
    """Its data are 255 times too large, and it augments them while it trains."""

    def on_before_batch_transfer(self, batch, index):
        return batch | {"image": batch["image"] / 5}

    def on_after_batch_transfer(self, batch, index):
        return batch | {"image": batch["image"] / 51 + self.trainer.training}

    def training_step(self, batch):
        return self(batch["image"]).square().mean()


@pytest.mark.parametrize("label", ["label", "species"])
def test_monitors_see_dict_batches_through_the_modules_hooks(label):
    points, classes = torch.eye(6)[[0, 1] * 4], [0, 1] * 4
    data = [{"image": 255 * x, label: y} for x, y in zip(points, classes, strict=True)]
    seen, model = [], Dividing(Optimization(partial(torch.optim.SGD, lr=0)))

    def features(images):
        seen.append(images)
        return images

    unpack = None if label == "label" else lambda batch: (batch["image"], batch["species"])
    monitor = KNNMonitor(data, data, k=1, features=features, unpack=unpack)
    (runner := trainer(max_epochs=1, callbacks=[monitor])).fit(model, DataLoader(data, 4))
    assert runner.callback_metrics["val/knn_top1"] == 1
    assert len(seen) == 4 and all(torch.equal(images, points) for images in seen)


def test_a_batch_whose_images_cannot_be_told_is_an_error():
    data = [{"left": torch.ones(6), "right": torch.ones(6)}] * 2
    with pytest.raises(ValueError, match=r"\['left', 'right'\].*unpack"):
        fit(Optimization(torch.optim.SGD), callbacks=[CollapseMonitor(data)], max_steps=1)


@pytest.mark.filterwarnings("error:the features have collapsed")
def test_a_few_healthy_features_are_not_called_collapsed():
    two = TensorDataset(BANK[0][:2].abs() + 1)
    assert measured(CollapseMonitor(two, features=torch.clone))["val/effective_rank"] < 2

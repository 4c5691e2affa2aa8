"""ImageData follows the Trainer's options that concern a loader, and any number of devices."""

import multiprocessing
from types import SimpleNamespace

import pytest
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.tuner import Tuner

from recipes.augment import Augment
from recipes.data import ImageData
from recipes.data.batch_size import BatchSize
from recipes.support.catalogue import find_config, packaged
from tests.images import Batches
from tests.modules import trainer
from tests.processes import quick_spawn
from tests.recipes.method_cases import build
from toolkit import Refusal
from toolkit.callbacks import KNNMonitor


def labels_by_step(images, **settings):
    runner = trainer(max_epochs=3, callbacks=[batches := Batches()], **settings)
    runner.fit(build("SimCLR"), ImageData(images, None, 16, batch_size=8))
    return [labels.tolist() for _, labels in batches.seen.values()]


def test_overfit_batches_repeats_its_batches_and_a_limit_does_not(images):
    repeated = labels_by_step(images, overfit_batches=2)
    assert repeated == repeated[:2] * 3 != labels_by_step(images, limit_train_batches=2)


def test_a_reload_takes_a_new_batch_size_and_leaves_no_workers(images):
    class Halve(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.datamodule.batch_size //= 2
            workers.append(len(set(multiprocessing.active_children()) - before))

    before, workers = set(multiprocessing.active_children()), []
    data = ImageData(images, None, 16, global_batch_size=8, storage="stream", num_workers=1)
    settings = {"reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
    runner = trainer(max_epochs=3, callbacks=[Halve(), batches := Batches()], **settings)
    runner.fit(build("SimCLR"), data)
    assert [len(labels) for _, labels in batches.seen.values()] == [8] * 3 + [4] * 6 + [2] * 12
    assert workers == [1] * 3


def test_the_tuners_batch_size_replaces_a_global_one(images):
    data = ImageData(images, None, 16, [Augment()], global_batch_size=24)
    model, runner = build("Supervised"), trainer(max_steps=1, callbacks=[batches := Batches()])
    size = Tuner(runner).scale_batch_size(model, datamodule=data, init_val=2, max_trials=2)
    runner.fit(model, data)
    assert len(batches.seen[0][1]) == size < 24


@pytest.mark.slow
def test_it_cannot_give_every_rank_all_images(images):
    runner = trainer(devices=2, strategy=quick_spawn(), use_distributed_sampler=False, max_steps=1)
    with pytest.raises(Exception, match=r"leave trainer\.use_distributed_sampler true"):
        runner.fit(build("SimCLR"), ImageData(images, None, 16, batch_size=4))


def test_the_plain_knn_monitor_takes_its_unaugmented_bank(images):
    runner = trainer(max_epochs=1, callbacks=[KNNMonitor()])
    runner.fit(build("SimCLR", "resnet_mini"), ImageData(images, None, 16, batch_size=8))
    assert runner.callback_metrics["val/knn_top1"] == 1


@pytest.mark.parametrize("name", packaged())
def test_on_more_devices_a_packaged_config_keeps_its_batch_or_scales_its_lr(name):
    config = yaml.safe_load(find_config(name).read_text())
    scales = config["model"]["init_args"]["optimization"].get("lr_scaling")
    assert scales or "global_batch_size" in config["data"]


def test_a_packaged_batch_rounds_down_for_devices_that_do_not_divide_it():
    three = SimpleNamespace(world_size=3, accumulate_grad_batches=1)
    (batch := BatchSize(None, 16, may_shrink=True)).divide_for(three)
    assert batch.per_step == 15
    with pytest.raises(Refusal, match="cannot be divided evenly"):
        BatchSize(None, 16, may_shrink=False).divide_for(three)

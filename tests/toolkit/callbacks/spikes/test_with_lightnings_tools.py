from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
)
from schedulefree import AdamWScheduleFree
from torch.utils.data import DataLoader

from tests.modules import trainer
from tests.toolkit.callbacks.spikes.runs import (
    ADAM,
    Corrupt,
    Net,
    actions,
    assert_equal_runs,
    batches,
    error_of,
    fit,
    poisoned,
    without,
)
from toolkit import Optimization, OptimizerMixin
from toolkit.callbacks import SpikeGuard


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Tunable(Net):
    lr = 0.01

    def configure_optimizers(self):
        return ADAM([param for param in self.parameters() if param.requires_grad], lr=self.lr)


TOOLS = {
    "fine-tuning": Thaw,
    "accumulation": partial(GradientAccumulationScheduler, {2: 4}),
    "lr finder": partial(LearningRateFinder, max_lr=0.1, num_training_steps=20),
    "pruning": partial(ModelPruning, "l1_unstructured", amount=0.02),
    "SWA": partial(StochasticWeightAveraging, 0.01, 2, device="cpu"),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_clean_run_is_plain_lightnings(tool):
    runs = [
        fit(batches(30), TOOLS[tool](), *some, module=Tunable(), max_epochs=4)
        for some in ([SpikeGuard()], [])
    ]
    assert_equal_runs(*runs)


class CorruptOnce(Corrupt):
    def on_train_batch_start(self, trainer, module, batch, index):
        super().on_train_batch_start(trainer, module, batch, trainer.global_step)


@pytest.mark.parametrize(("tool", "step"), [("fine-tuning", 80), ("SWA", 89)])
def test_it_goes_back_across_what_a_tool_did_at_an_epochs_start(tool, step):
    callbacks = TOOLS[tool](), CorruptOnce(step), (guard := SpikeGuard())
    module = fit(batches(30), *callbacks, module=Tunable(), max_epochs=5)
    assert actions(guard) == ["rollback"] and error_of(module, batches(9, seed=2)) < 0.4


class Free(OptimizerMixin, Net):
    configure_optimizers = OptimizerMixin.configure_optimizers

    def __init__(self):
        super().__init__()
        self.optimization = Optimization(partial(AdamWScheduleFree, lr=0.01))

    def validation_step(self, batch):
        pass


def test_a_schedule_free_optimizer_that_validates_in_the_trouble():
    def run(data, *callbacks):
        runner = trainer(max_epochs=1, val_check_interval=1, callbacks=list(callbacks))
        runner.fit(module := Free(), DataLoader(data, None), DataLoader(data[:1], None))
        return dict(module.named_parameters())

    with pytest.warns(UserWarning, match="step"):
        guarded = run(poisoned(batches(90), range(40, 48)), SpikeGuard())
    oracle = run(without(batches(90), range(40, 53)))
    del guarded["net.0.bias"], oracle["net.0.bias"]  # whose gradient is rounding, before BatchNorm
    torch.testing.assert_close(guarded, oracle, atol=1e-4, rtol=1e-4)

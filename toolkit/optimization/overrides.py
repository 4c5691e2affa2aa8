"""The one place where an optimizer's methods are replaced, and only on the instance."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from toolkit.optimization.helper import Helper
from toolkit.support.lightning_internals import wrapped_optimizers


class OptimizerOverrides(Helper):
    """Replaces `add_param_group` and `load_state_dict`, whose hooks are absent or unreliable."""

    def __init__(self, optimizer: Optimizer, **methods: Callable[..., Any]) -> None:
        self.optimizer, self.methods = optimizer, methods
        vars(optimizer).update(methods)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for wrapper in wrapped_optimizers(trainer):  # which inherit the class's own methods
            if wrapper.optimizer is self.optimizer:
                vars(wrapper).update(self.methods)

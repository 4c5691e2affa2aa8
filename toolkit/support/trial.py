"""A trial is a run that its user has cut short on purpose. It may end within its warm-up."""

from lightning.pytorch import LightningModule, Trainer

_MARK = "layerwise_trial"


def mark_as_trial(module: LightningModule) -> None:
    """Mark a module's run as a trial, for a reason that the Trainer does not show."""
    vars(module)[_MARK] = True


def is_trial(trainer: Trainer) -> bool:
    limit = trainer.limit_train_batches  # which overfit_batches and fast_dev_run set too
    has_few_batches = isinstance(limit, int) or limit < 1
    return has_few_batches or trainer.max_steps >= 0 or _MARK in vars(trainer.lightning_module)

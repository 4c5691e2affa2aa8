"""A resumed run's debts to the validations before its checkpoint."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader, rank_zero_warn

from toolkit.support.lightning_loop import set_validation_up


def set_up_as_before(trainer: Trainer, epoch: float) -> None:
    """Make its loaders and start their persistent workers, which draws random numbers only once."""
    if not trainer.enable_validation:
        return
    set_validation_up(trainer, epoch)
    for loader in CombinedLoader(trainer.val_dataloaders).flattened:
        if getattr(loader, "persistent_workers", False):
            iter(loader)


def run_end_hook(trainer: Trainer) -> None:
    """Call the module's `on_validation_end`, which comes after a ModelCheckpoint has saved.

    It cannot run before that save, as it may read the file.
    """
    try:
        trainer.lightning_module.on_validation_end()
    except Exception as error:  # it wants what that validation had left in memory
        rank_zero_warn(
            f"the run goes on without its last on_validation_end, which raised {error!r}"
        )

"""Whether a run excludes the parameters that a model marks. One that did not keeps its groups."""

from lightning.pytorch import LightningModule

from toolkit.migrate import MIGRATIONS, Checkpoint, migrate
from toolkit.support.lightning_internals import loaded_checkpoint

EXCLUDES_MARKED = "layerwise_excludes_marked"  # in a checkpoint, and on a module during its run


def excludes_marked(module: LightningModule) -> bool:
    trainer = module.trainer
    if checkpoint := loaded_checkpoint(trainer):
        follow(module, checkpoint)
    elif not (trainer.ckpt_path or trainer.global_step):
        follow(module, {})
    return vars(module).get(EXCLUDES_MARKED, True)


def follow(module: LightningModule, checkpoint: Checkpoint) -> None:
    migrate(checkpoint, str(module.trainer.ckpt_path), MIGRATIONS)
    vars(module)[EXCLUDES_MARKED] = checkpoint.get(EXCLUDES_MARKED, True)

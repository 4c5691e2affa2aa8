"""Whether a method and its data go together."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from recipes.data import ImageData
from recipes.data.images import UNLABELLED, some_of
from recipes.data.sources.labels import class_name
from toolkit.errors import BadValue
from toolkit.support.devices import constant

_FROM_SCRATCH, _FROM_PRETRAINED = 200, 50  # steps, below which our configs learn little


def check_view_count(method: Any, data: ImageData) -> None:
    count, wanted, fewest = len(data.views), method.view_count, method.fewest_views
    if count != wanted if wanted else count < fewest:
        takes = f"{type(method).__name__} takes {wanted or f'{fewest} or more'} views"
        raise BadValue(f"{takes}, but data.views makes {count}")


def trains_batch_norm(module: nn.Module, kind: type = nn.modules.batchnorm._BatchNorm) -> bool:
    return any(isinstance(layer, kind) and layer.training for layer in module.modules())


def check_batch_norms(method: Any, data: ImageData) -> None:
    """Only on several GPUs do they see the other processes' images."""
    alone = method.trainer.world_size == 1 or method.device.type == "cpu"
    if data.batch_size == 1 and alone and trains_batch_norm(method, nn.BatchNorm1d):
        name = type(method).__name__
        raise BadValue(f"{name} has BatchNorm in its heads, which needs a batch of 2 or more")
    if method.micro_batch_size == 1 < data.batch_size and trains_batch_norm(method.backbone):
        raise BadValue("the backbone has BatchNorm, so micro_batch_size must be 2 or more")


def warn_of_few_steps(method: Any, data: ImageData) -> None:
    """Not if the user has cut the run short on purpose."""
    trainer = method.trainer
    enough = _FROM_PRETRAINED if method.was_given_weights else _FROM_SCRATCH
    is_cut = trainer.max_steps != -1 or trainer.num_training_batches < len(trainer.train_dataloader)
    if not is_cut and (steps := trainer.estimated_stepping_batches) < enough:
        rank_zero_warn(
            f"this run has only {steps:,} steps on its {len(data.training_images):,} images, which "
            f"is too few to learn much. For {enough:,} or more, raise trainer.max_epochs or lower "
            "the batch size"
        )


def matched_by_name(labels: Tensor, data: ImageData, classes: list[str]) -> Tensor:
    """The data's labels, as indices into a classifier's `classes`. Other classes lose theirs."""
    theirs = list(data.found.classes)
    if theirs == classes:
        return labels
    theirs, classes = list(map(class_name, theirs)), list(map(class_name, classes))
    if unknown := sorted(set(theirs) - set(classes)):
        lacks = f"{data.name} has classes that the classifier was not trained on"
        if len(unknown) == len(theirs):
            raise BadValue(f"{lacks}: {some_of(unknown)}")
        rank_zero_warn(f"{lacks}, whose images are not scored: {some_of(unknown)}")
    places = {name: place for place, name in enumerate(classes)}
    table = (*(places.get(name, UNLABELLED) for name in theirs), UNLABELLED)
    return constant(table, labels.dtype, labels.device)[labels]

"""Whether a method and its data go together."""

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from recipes.data import ImageData
from recipes.data.images import UNLABELLED
from toolkit.errors import BadValue
from toolkit.support.devices import constant


def check_view_count(method: str, wanted: int | None, fewest: int, data: ImageData) -> None:
    count = len(data.views)
    if count != wanted if wanted else count < fewest:
        raise BadValue(
            f"{method} takes {wanted or f'{fewest} or more'} views, but data.views makes {count}"
        )


def check_batch_norms(method: LightningModule, data: ImageData) -> None:
    """Only on several GPUs may they see the other processes' images."""
    alone = method.trainer.world_size == 1 or method.device.type == "cpu"
    norms = any(isinstance(layer, nn.BatchNorm1d) and layer.training for layer in method.modules())
    if data.batch_size == 1 and alone and norms:
        name = type(method).__name__
        raise BadValue(f"{name} has BatchNorm in its heads, which needs a batch of 2 or more")


def matched_by_name(labels: Tensor, data: ImageData, classes: list[str]) -> Tensor:
    """The data's labels, as places among a classifier's `classes`."""
    theirs = list(data.splits.classes)
    if theirs == classes:
        return labels
    if unknown := sorted(set(theirs) - set(classes)):
        raise BadValue(
            f"{data.name} has classes that the classifier was not trained on: "
            f"{', '.join(unknown[:10])}"
        )
    places = {name: place for place, name in enumerate(classes)}
    table = (*(places[name] for name in theirs), UNLABELLED)
    return constant(table, labels.dtype, labels.device)[labels]

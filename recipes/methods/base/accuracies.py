"""The accuracies of a method's classifier in a run."""

from torch import Tensor, nn

from recipes.distributed import spans_processes
from toolkit.support.accuracy import Accuracy


def balanced_name(name: str) -> str:
    """The name of a metric's balanced form, such as `val/balanced` for `val/top1`."""
    return name.removesuffix("top1") + "balanced"


class Accuracies(nn.Module):
    def __init__(self, classes: int, across_ranks: bool = True) -> None:
        super().__init__()
        settings = {"distributed_available_fn": spans_processes, "sync_on_compute": across_ranks}
        self.top1, self.balanced = (Accuracy(classes, b, **settings) for b in (False, True))

    def update(self, logits: Tensor, labels: Tensor) -> None:
        for metric in (self.top1, self.balanced):
            metric.update(logits.argmax(dim=1), labels)

    def named(self, name: str) -> dict[str, Accuracy]:
        return {name: self.top1, balanced_name(name): self.balanced}

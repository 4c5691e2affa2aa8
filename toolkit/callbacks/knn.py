"""Weighted k-nearest-neighbour accuracy (Wu et al. 2018, arXiv:1805.01978)."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import normalize

from toolkit.callbacks.checkpoint import stop_if_terminated
from toolkit.callbacks.features import (
    Data,
    FeatureMonitor,
    Features,
    Unpack,
    gather_rows,
    training_data,
    validation_data,
)
from toolkit.errors import BadValue
from toolkit.support.accuracy import Accuracy
from toolkit.support.neighbours import QUERY_CHUNK, vote


class KNNMonitor(FeatureMonitor):
    """Logs `val/knn_top1`: each query takes the vote of its nearest neighbours in the bank.

    `val/knn_balanced` is the mean accuracy of the queries' classes.

    Args:
        bank: Labelled images to vote: a data set, a loader, or a function that makes a loader.
            A negative label leaves its image out. By default the data module's `bank_dataloader()`
            if it has one, or else the Trainer's training data.
        queries: The images to classify. By default the Trainer's validation data.
        k: The number of neighbours, or the whole bank if that is smaller.
        temperature: A vote weighs exp(cosine similarity / temperature).
        features: A function from images to features, or the name of one on the module.
        batch_size: The batch size for data that comes without a loader.
        unpack: A function from a batch to (images, labels), for a batch of another form.
    """

    max_bank_size: int | None = None  # a subclass may use an evenly spaced sample of the bank

    def __init__(
        self,
        bank: Data | None = None,
        queries: Data | None = None,
        *,
        k: int = 20,
        temperature: float = 0.07,
        features: Features = "forward",
        batch_size: int = 256,
        unpack: Unpack | None = None,
    ) -> None:
        super().__init__(features, batch_size, unpack)
        if k < 1 or not temperature > 0:
            raise BadValue(f"k and temperature must be positive, got {k} and {temperature}")
        self.bank, self.queries, self.k, self.temperature = bank, queries, k, temperature

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        bank_data = training_data(trainer) if self.bank is None else self.bank
        query_data = validation_data(trainer) if self.queries is None else self.queries
        if bank_data is None or query_data is None:
            raise BadValue("KNNMonitor has no data: give it `bank` and `queries`")
        own_share = self._extract(trainer, module, bank_data, self.max_bank_size)
        bank, votes = (gather_rows(trainer, rows) for rows in own_share)
        queries, labels = self._extract(trainer, module, query_data)
        highest = [int(side.max()) for side in (votes, gather_rows(trainer, labels))]
        if min(highest) < 0:
            raise BadValue(
                "KNNMonitor cannot use unlabelled data: batches must be (images, class indices)"
            )
        if min(highest) == max(highest) == 0:
            raise BadValue("KNNMonitor needs labels of two classes, but every image is class 0")

        classes, known = max(highest) + 1, votes >= 0
        bank, votes = bank[known], votes[known]
        normalize(bank, out=bank)
        guesses = []
        for chunk in queries.split(QUERY_CHUNK):
            stop_if_terminated(trainer)
            guesses.append(vote(chunk, bank, votes, self.k, self.temperature))
        metrics = {}
        for name, balanced in (("val/knn_top1", False), ("val/knn_balanced", True)):
            accuracy = Accuracy(classes, balanced, sync_on_compute=trainer.world_size > 1)
            accuracy.to(labels.device).update(torch.cat(guesses), labels)
            metrics[name] = accuracy.compute().item()
        return metrics

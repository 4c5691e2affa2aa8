"""The weighted vote of nearest neighbours (Wu et al. 2018, arXiv:1805.01978)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

QUERY_CHUNK, BANK_CHUNK = 512, 32_768


def vote(
    queries: Tensor,
    bank: Tensor,
    votes: Tensor,
    k: int,
    temperature: float,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Classify each query by its neighbours in `bank`, whose unit rows have the classes `votes`."""
    temperature = max(temperature, torch.finfo(bank.dtype).tiny)  # or the division overflows
    classes, guesses = int(votes.max()) + 1, []
    for chunk in queries.split(QUERY_CHUNK):
        similarities, labels, chunk = [], [], normalize(chunk)
        for rows, row_labels in zip(bank.split(BANK_CHUNK), votes.split(BANK_CHUNK), strict=True):
            nearest = (chunk @ rows.T).topk(min(k, len(rows)))
            similarities.append(nearest.values)
            labels.append(row_labels[nearest.indices])
        nearest = torch.cat(similarities, dim=1).topk(min(k, len(bank)))
        neighbours = torch.cat(labels, dim=1).gather(1, nearest.indices)
        weights = (nearest.values / temperature).softmax(dim=1)
        tally = weights.new_zeros(len(chunk), classes).scatter_add_(1, neighbours, weights)
        if class_weights is not None:
            tally *= class_weights[:classes]
        guesses.append(tally.argmax(1))
    return torch.cat(guesses)

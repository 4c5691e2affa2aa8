"""The weighted vote of nearest neighbours (Wu et al. 2018, arXiv:1805.01978)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

QUERY_CHUNK, BANK_CHUNK = 512, 32_768


def vote(queries: Tensor, bank: Tensor, votes: Tensor, k: int, temperature: float) -> Tensor:
    """Classify each query by its neighbours in `bank`, whose unit rows have the classes `votes`."""
    chunks = tallies(queries, bank, votes, [k], temperature, int(votes.max()) + 1)
    return torch.cat([tally.argmax(dim=1) for (tally,) in chunks])


def tallies(
    queries: Tensor,
    bank: Tensor,
    votes: Tensor,
    ks: Sequence[int],
    temperature: float,
    classes: int,
) -> Iterator[list[Tensor]]:
    """Each class's share of the vote at each k, from one search for each chunk of queries."""
    temperature = max(temperature, torch.finfo(bank.dtype).tiny)  # or the division overflows
    for chunk in queries.split(QUERY_CHUNK):
        similarities, neighbours = _nearest(normalize(chunk), bank, votes, max(ks))
        shares = []
        for k in ks:
            weights = (similarities[:, :k] / temperature).softmax(dim=1)
            empty = weights.new_zeros(len(chunk), classes)
            shares.append(empty.scatter_add_(1, neighbours[:, :k], weights))
        yield shares


def _nearest(queries: Tensor, bank: Tensor, votes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The similarities and the classes of each query's k neighbours, the nearest first."""
    similarities, labels = [], []
    for rows, row_labels in zip(bank.split(BANK_CHUNK), votes.split(BANK_CHUNK), strict=True):
        nearest = (queries @ rows.T).topk(min(k, len(rows)))
        similarities.append(nearest.values)
        labels.append(row_labels[nearest.indices])
    nearest = torch.cat(similarities, dim=1).topk(min(k, len(bank)))
    return nearest.values, torch.cat(labels, dim=1).gather(1, nearest.indices)

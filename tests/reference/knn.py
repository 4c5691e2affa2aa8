"""Weighted kNN, one query at a time."""

import numpy as np
import torch


def labelled_points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    return torch.randn(count, 6, generator=generator) + torch.eye(6)[labels], labels


def knn_accuracy(bank, bank_labels, queries, labels, k, temperature):
    bank, queries = (x.double().numpy() for x in (bank, queries))
    correct = 0
    for query, label in zip(queries, labels.tolist(), strict=True):
        cosines = bank @ query / np.linalg.norm(bank, axis=1) / np.linalg.norm(query)
        nearest = np.argsort(-cosines)[:k]
        votes = np.bincount(bank_labels.numpy()[nearest], np.exp(cosines[nearest] / temperature))
        correct += votes.argmax() == label
    return correct / len(queries)

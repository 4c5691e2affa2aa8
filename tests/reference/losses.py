"""The losses in float64 NumPy, by loops over the terms of each paper's equations."""

from itertools import permutations, product

import numpy as np


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def nt_xent(first, second, temperature):
    rows, n, terms = np.concatenate([first, second]), len(first), []
    for i, row in enumerate(rows):
        scores = [np.exp(cosine(row, other) / temperature) for other in rows]
        terms.append(-np.log(scores[(i + n) % (2 * n)] / sum(scores[:i] + scores[i + 1 :])))
    return np.mean(terms)


def multi_crop_nt_xent(views, temperature):
    """Caron et al. 2020, appendix A.6: one term for each ordered pair of an image's views."""
    terms = []
    for image, (one, other) in product(range(views.shape[1]), permutations(views, 2)):
        negatives = np.delete(views, image, axis=1).reshape(-1, views.shape[2])
        scores = [
            np.exp(cosine(one[image], row) / temperature) for row in (other[image], *negatives)
        ]
        terms.append(-np.log(scores[0] / sum(scores)))
    return np.mean(terms)


def byol(predictions, targets):
    return np.mean([2 - 2 * cosine(p, z) for p, z in zip(predictions, targets, strict=True)])


def moco(queries, keys, temperature):
    logits = np.array([[cosine(query, key) / temperature for key in keys] for query in queries])
    return 2 * temperature * np.mean([-np.log(softmax(row)[i]) for i, row in enumerate(logits)])


def barlow(first, second, weight):
    a, b = ((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) for x in (first, second))
    return sum(
        (1 - c) ** 2 if i == j else weight * c**2
        for i, j in np.ndindex(a.shape[1], b.shape[1])
        for c in [np.mean(a[:, i] * b[:, j])]
    )


def vicreg(first, second, weights):
    loss = weights[0] * np.mean((first - second) ** 2)
    for x in (first, second):
        loss += weights[1] * np.mean(np.maximum(0, 1 - np.sqrt(x.var(0, ddof=1) + 1e-4))) / 2
        loss += weights[2] * 2 * np.sum(np.triu(np.cov(x.T), 1) ** 2) / x.shape[1]
    return loss


def dino(student, teacher, centre, temperature, teacher_temperature):
    return np.mean(
        [
            -softmax((teacher[t, n] - centre) / teacher_temperature)
            @ np.log(softmax(student[s, n] / temperature))
            for t, s, n in np.ndindex(len(teacher), *student.shape[:2])
            if t != s
        ]
    )


def mae(predicted, patches, normalise):
    terms = []
    for index in np.ndindex(patches.shape[:2]):
        patch = patches[index]
        target = (patch - patch.mean()) / np.sqrt(patch.var(ddof=1) + 1e-6) if normalise else patch
        terms.append(np.mean((predicted[index] - target) ** 2))
    return np.mean(terms)


def cross_entropy(logits, labels):
    terms = [-np.log(softmax(row)[y]) for row, y in zip(logits, labels, strict=True) if y >= 0]
    return sum(terms) / len(labels)


def lejepa(embeddings, whole, directions, weight):
    centres, statistics = embeddings[np.array(whole)].mean(0), []
    t = np.linspace(-3, 3, 33)
    for view in embeddings:
        for direction in directions:
            empirical = np.exp(1j * np.outer(t, view @ direction)).mean(1)
            errors = np.abs(empirical - np.exp(-(t**2) / 2)) ** 2 * np.exp(-(t**2) / 2)
            statistics.append(len(view) * np.sum((errors[1:] + errors[:-1]) / 2 * np.diff(t)))
    distance = np.mean([(view - centres) ** 2 for view in embeddings])
    return (1 - weight) * distance + weight * np.mean(statistics)

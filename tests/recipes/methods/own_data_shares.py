"""Scores of validation sets that two ranks cannot share equally. It runs under torchrun."""

import json
import os

import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from tests.modules import trainer
from tests.pipelines import Colours
from tests.recipes.method_cases import build


def scores(count, batch_size, sampler_for=lambda data: None):
    """The logged accuracies, and the one that a single pass over the images gives."""
    model, runner = build("Supervised", "resnet_mini"), trainer(devices=2, max_steps=1)
    train, val = Colours(12), Colours(count, seed=1)
    runner.fit(model, DataLoader(train, 3))
    with torch.no_grad():
        guesses = model.eval().classifier(model(default_collate(list(val))[0])).argmax(1)
    val.labels = (guesses + (torch.arange(count) > 0)) % 3  # only the first image is a hit
    val.classes = model.classes
    loader = DataLoader(val, batch_size, sampler=sampler_for(val))
    (validated,) = runner.validate(model, [loader], verbose=False)
    (tested,) = runner.test(model, loader, verbose=False)
    return validated["val/top1"], tested["test/top1"], 1 / count


if __name__ == "__main__":
    results = [scores(7, 2), scores(7, 3), scores(8, 3), scores(1, 4)]
    results.append(scores(7, 8, lambda data: range(len(data))))
    results.append(scores(7, 3, DistributedSampler))
    if os.environ["RANK"] == "0":
        print(json.dumps(results))

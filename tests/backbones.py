"""Backbones of a user's own."""

from torch import nn


class Quadrants(nn.Sequential):
    """From the mean colour of each quarter of an image."""

    def __init__(self, width: int = 6):
        pooling = nn.AdaptiveAvgPool2d(2), nn.Flatten()
        super().__init__(*pooling, nn.Linear(12, width), nn.BatchNorm1d(width), nn.Tanh())


class Broken(Quadrants):
    def __init__(self, width: int = 6):
        super().__init__(int("many"))


class Unpooled(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 3)

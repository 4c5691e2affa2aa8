"""Augmentation of whole batches on any device, with separate draws for every image."""

from recipes.augment.colour import normalise, to_pixels
from recipes.augment.view import Augment
from recipes.support.inputs import MEAN, STD

__all__ = ["MEAN", "STD", "Augment", "normalise", "to_pixels"]

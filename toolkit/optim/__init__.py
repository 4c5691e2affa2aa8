"""Optimizers for large batches. Importing them loads neither Lightning nor Numba."""

from toolkit.optim.adamax import Adamax
from toolkit.optim.engine.backends import default_backend as default_backend
from toolkit.optim.lamb import LAMB
from toolkit.optim.laprop import LaProp
from toolkit.optim.lars import LARS
from toolkit.optim.wrapper import LARSWrapper

__all__ = ["LAMB", "LARS", "Adamax", "LARSWrapper", "LaProp"]

"""Optimizers for large batches. Importing them loads neither Lightning nor Numba."""

from toolkit.optim import check_cases  # noqa: F401
from toolkit.optim.adamax import Adamax
from toolkit.optim.engine.base import MultiTensorOptimizer as MultiTensorOptimizer
from toolkit.optim.engine.foreach import master_weights as master_weights
from toolkit.optim.engine.foreach import squared_norms as squared_norms
from toolkit.optim.engine.foreach import widened as widened
from toolkit.optim.engine.traits import Traits as Traits
from toolkit.optim.lamb import LAMB
from toolkit.optim.laprop import LaProp
from toolkit.optim.lars import LARS
from toolkit.optim.muon import Muon
from toolkit.optim.wrapper import LARSWrapper

__all__ = ["LAMB", "LARS", "Adamax", "LARSWrapper", "LaProp", "Muon"]

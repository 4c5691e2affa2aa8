"""Going on from a checkpoint: the place in the data, and the optimizer's state."""

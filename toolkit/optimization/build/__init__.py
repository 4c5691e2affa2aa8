"""Build an Optimization's optimizers, ours or another library's."""

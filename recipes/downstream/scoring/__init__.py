"""The scores that `evaluate` gives a model, and their table and report."""

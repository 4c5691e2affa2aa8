"""Runs side by side, from their configs and metrics alone. This needs no torch."""

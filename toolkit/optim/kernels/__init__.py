"""Fused updates, imported on first use. They hold arithmetic only."""

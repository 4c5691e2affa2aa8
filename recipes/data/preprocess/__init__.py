"""Resolve the input settings, and crop images for evaluation."""

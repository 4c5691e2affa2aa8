"""Loaders that make batches of images: in memory, cached or streamed."""

"""Self-supervised training, built on the toolkit."""

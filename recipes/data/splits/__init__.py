"""Split images for training and validation, and find those that may score a model."""

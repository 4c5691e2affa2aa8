"""Which images train and which validate, and which of those may score a model."""

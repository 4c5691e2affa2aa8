"""The callbacks that a recipe adds to its Trainer."""

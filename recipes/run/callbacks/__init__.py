"""What a recipe adds to its Trainer."""

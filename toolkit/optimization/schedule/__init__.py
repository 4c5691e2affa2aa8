"""The run's length, position and lr."""

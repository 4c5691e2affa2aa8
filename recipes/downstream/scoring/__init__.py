"""What `evaluate` finds out about a model, and how it is shown."""

"""A run's settings on their way to the parser: the user's arguments, and a stored run's."""

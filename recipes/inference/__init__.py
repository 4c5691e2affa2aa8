"""Using a finished encoder: its features, the rows that keep them, and classifiers on top."""

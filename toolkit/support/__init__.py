"""Machinery that the toolkit and the recipes share. Importing this package loads no torch."""

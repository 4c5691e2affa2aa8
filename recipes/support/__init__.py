"""Small helpers for all of the recipes. Importing this package loads no torch."""

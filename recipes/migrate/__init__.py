"""Bring a recipe's stored files to today's format. docs/files.md says how the formats differ."""

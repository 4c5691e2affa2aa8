"""Assembling a run; its folder, monitors and report. Importing this package loads no torch."""

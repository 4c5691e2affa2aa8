"""Signals, SLURM, the hardware and the run folder's lock."""

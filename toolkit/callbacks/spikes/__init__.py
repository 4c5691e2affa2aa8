"""SpikeGuard: its decisions, its copies of a run's state, and what it tells of both."""

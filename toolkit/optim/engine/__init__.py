"""The optimizers' shared engine: batching, backends, checks, state and sharding."""

"""What the optimizers share: batching, backends, checks, state and sharding."""

"""From an Optimization to optimizers, and what is known of other libraries' optimizers."""

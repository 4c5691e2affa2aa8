"""One reading of each step's loss and gradients, which the guards and the monitors share."""

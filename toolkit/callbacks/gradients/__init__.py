"""What the guards and the monitors share: one reading of each step's loss and gradients."""

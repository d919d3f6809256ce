"""What the optimizers share. None of it is public."""

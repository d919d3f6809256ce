"""Works around XLA's slow convolutions inside conditionals on a CPU."""

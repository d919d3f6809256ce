"""What a GPU would be asked to do for a step. See `python -m benchmarks.kernels -h`."""

"""When flatness is worth its cost. See `python -m benchmarks.study -h`."""

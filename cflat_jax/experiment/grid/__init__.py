"""Many runs at once: comparisons, and the paper's tables."""

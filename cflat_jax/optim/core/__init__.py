"""What the rules are written with: the vector, the step, the trigger and the cache."""

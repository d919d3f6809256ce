"""What makes a rule a link in an Optax chain, and guards it."""

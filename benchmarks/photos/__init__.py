"""The measurements behind the defaults for a user's own images."""

"""The options of a run: their schema, their defaults, and presets."""

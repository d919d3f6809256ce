"""What the methods share, and what a method of a user's own is made of."""

"""Takes the gradients of a loss, on a whole batch or on its parts."""

"""The training loop that every method shares, with its optimiser and checkpoints."""

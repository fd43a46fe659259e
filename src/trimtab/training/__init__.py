"""The one training loop, with its events and checkpoints."""

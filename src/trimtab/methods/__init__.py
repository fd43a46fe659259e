"""Each method says what to learn from and what the loss is; `training.loop` does the rest."""

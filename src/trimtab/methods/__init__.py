"""One file a method. Each says what to learn from and what the loss is; `training.loop` does the rest."""

"""Measure models, and decide what the measurements mean. Like the training core, it needs only torch."""

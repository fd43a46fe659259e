"""Whether a run's model becomes the champion. Start at promotion.py."""

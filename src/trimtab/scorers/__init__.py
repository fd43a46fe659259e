"""Everything that maps prompts and responses to floats: see `Scorer` in base.py."""

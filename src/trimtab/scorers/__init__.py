"""Everything that maps prompts and responses to floats: see `methods.scoring.Scorer`."""

"""From users' files to token tables."""

"""Draw responses from a policy."""

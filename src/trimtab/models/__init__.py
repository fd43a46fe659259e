"""Policies, reward models, and the fast paths that they run on."""

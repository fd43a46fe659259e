"""Scored trajectories from a policy."""

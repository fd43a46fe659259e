"""Measurements of a policy, the over-optimisation alarm, the promotion gate and the report."""

"""Tests on a live cluster. `make cluster-check` runs them, and without it they skip."""

"""trimtab beside TRL. `make bench` runs it, and docs/figures.md explains it."""

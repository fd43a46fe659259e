"""trimtab beside TRL. `make bench` runs it, and docs/performance.md explains it."""

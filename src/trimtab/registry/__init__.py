"""MLflow's model registry: versions and their verdicts, the champion's log, approval and rollback."""

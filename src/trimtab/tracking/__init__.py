"""MLflow: runs, live curves and the model registry."""

"""MLflow's runs: their parameters, curves and tables."""
